"""Makes media files in the rarer forms that `pack` accepts."""

import io
import struct

import numpy as np
import soundfile

RATE = 16000
TIME = np.arange(3 * RATE) / RATE
STEREO = np.stack([0.5 * np.sin(2765 * TIME), 0.3 * np.sin(900 * TIME**2)], axis=1)


def encoded(samples, format, subtype=None, endian=None, rate=RATE, **options):
    file = io.BytesIO()
    with soundfile.SoundFile(
        file, "w", rate, samples[:1].size or 1, subtype, endian, format, **options
    ) as sound:
        sound.write(samples)
    return file.getvalue()


def wav(data, bits, slot, size=None, before=b"", after=b""):
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, RATE, RATE * slot, slot, bits)
    size = struct.pack("<I", len(data) if size is None else size)
    return b"RIFF\xff\xff\xff\xffWAVE" + header + before + b"data" + size + data + after


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(20) + flac[42:]


def without_xing_header(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME") + 40) :]


def audio_of_every_encoding():
    plain = ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
    kinds = [(f, s, None) for f in ("WAV", "WAVEX", "RF64") for s in (*plain, "PCM_U8")]
    kinds += [("WAV", s, "BIG") for s in plain]
    kinds += [("FLAC", s, None) for s in ("PCM_S8", "PCM_16", "PCM_24")]
    kinds += [(f, "PCM_16", None) for f in ("AIFF", "AU", "W64", "NIST")]
    kinds += [("WAV", "IMA_ADPCM", None), ("OGG", "VORBIS", None), ("OGG", "OPUS", None)]
    kinds += [("MP3", None, None)]
    files = {"-".join(map(str, kind)): encoded(STEREO, *kind) for kind in kinds}  # No extensions.
    return files


def audio_that_libsndfile_misreads():
    """Returns the files by name, and the 24-bit samples that each of them holds."""
    values = np.array([-96, 23052, 8388607, -8388608], "<i4")
    pcm = b"".join(int(value).to_bytes(3, "little", signed=True) for value in values)
    flac = encoded(values << 8, "FLAC", "PCM_24")
    tag = b"ID3\4\0\0\0\1\0\0" + bytes(16384)
    files = {
        "low in slot": wav((values & 0xFFFFFF).tobytes(), 24, 4),
        "sign extended": wav(values.tobytes(), 24, 4),
        "high in slot": wav((values << 8).tobytes(), 24, 4),
        "64 bits": wav((values.astype("<i8") << 40).tobytes(), 64, 8),
        "size zero": wav(pcm, 24, 3, size=0),
        "size all ones": wav(pcm + b"\1", 24, 3, size=0xFFFFFFFF),
        "streamed, then tagged": wav(pcm, 24, 3, size=0x7FFF0000, after=b"LIST\4\0\0\0INFO"),
        "trailing chunk": wav(pcm, 24, 3, after=b"LIST\4\0\0\0INFO"),
        "padded chunk": wav(pcm, 24, 3, before=b"note\1\0\0\0x\0"),
        "unpadded chunk": wav(pcm, 24, 3, before=b"note\1\0\0\0x"),
        "flac of unknown length": without_length(flac),
        "flac between tags": tag + without_length(flac) + b"TAG" + bytes(125),
    }
    return files, values


def whole_mp3s():
    mp3 = encoded(STEREO, "MP3")
    bare = without_xing_header(mp3)
    tag = b"ID3\3\0\0\0\0\0\x10" + bytes(16)
    files = {
        "plain": mp3,
        "tagged": tag + mp3 + b"TAG" + bytes(125),
        "padded": bytes(100) + mp3 + bytes(3000),
        "bare": bare,
        "bare, padded": bare + bytes(3000),
        "bare, joined": bare + b"TAG" + bytes(125) + tag + bare,
        "joined": mp3 + tag + mp3,
    }
    return files


def bmp(width, height, bits, compression, table, pixels, header_size=40):
    """`table` is the masks or the palette; masks count as part of a header of over 40 bytes."""
    if header_size == 12:
        header = struct.pack("<IHHHH", header_size, width, height, 1, bits)
    else:
        header = struct.pack("<IiiHHI20x", header_size, width, height, 1, bits, compression)
    header = (header[:header_size] + table).ljust(header_size, b"\0")
    return struct.pack("<2s8xI", b"BM", 14 + len(header)) + header + pixels


def random_runs(random, width, height, bits):
    """Run-length codes of every kind, some of which reach past the end of their row."""
    codes = b""
    for _ in range(height):
        for kind in random.integers(0, 5, 3):
            count = int(random.integers(3, width // 2 + 2))
            if kind < 2:
                codes += bytes([count]) + random.bytes(1)
            elif kind < 4:
                codes += bytes([0, count]) + random.bytes((count * bits + 15) // 16 * 2)
            else:
                codes += bytes([0, 2, count, random.integers(0, 2)])
        codes += b"\0\0"
    return codes + b"\0\1"


def odd_bmps():
    """Returns the bytes of each file by its name."""
    random = np.random.default_rng(0)

    def rows(bits):
        return random.bytes((7 * bits + 31) // 32 * 4 * 5)

    palette = random.bytes(1024)
    greys = b"".join(bytes([level, level, level, 0]) for level in range(256))
    files = {
        "rle4-odd-literal": bmp(4, 1, 4, 2, palette[:64], b"\0\3\x12\x30\1\x40\0\1"),
        "rle8-move": bmp(4, 2, 8, 1, palette, b"\1\7\0\2\1\1\2\5\0\1"),
        "rle8-early-end": bmp(4, 3, 8, 1, palette, b"\4\7\0\1"),
        "rle8-no-end": bmp(4, 1, 8, 1, palette, b"\4\7"),
        "rle8-empty-row": bmp(4, 3, 8, 1, palette, b"\4\7\0\0\0\0\4\5\0\1"),
        "rle8-odd-offset": bmp(4, 1, 8, 1, palette + b"\0", b"\0\3\1\2\3\0\1\4\0\1"),
        "grey-4": bmp(7, 5, 4, 0, greys[:64], rows(4)),
        "short-palette": bmp(7, 5, 8, 0, palette[:400], rows(8)),
        "offset-of-palette": bmp(7, 5, 4, 0, b"", palette[:64] + rows(4)),
        "unpadded-end": bmp(7, 5, 24, 0, b"", rows(24)[:-3]),
        "zero-alpha": bmp(
            1, 1, 32, 3, struct.pack("<4I", *(255 << 8 * np.arange(4))), b"abc\0", 56
        ),
    }
    for bits in (1, 2, 4, 8, 16, 24, 32):
        for header_size, height in [(12, 5), (16, 5), (40, 5), (40, -5)]:
            table = palette[: (3 if header_size == 12 else 4) << bits] if bits <= 8 else b""
            name = f"plain-{bits}-header-{header_size}-height-{height}"
            files[name] = bmp(7, height, bits, 0, table, rows(bits), header_size)
    for bits, compression in [(8, 1), (4, 2)]:
        for number, height in enumerate([9, 9, 9, -9]):
            runs = random_runs(random, 13, 9, bits)
            files[f"rle{bits}-{number}"] = bmp(13, height, bits, compression, palette, runs)
    for name, bits, masks in [
        ("565", 16, [0xF800, 0x7E0, 0x1F, 0]),
        ("4444", 16, [0xF00, 0xF0, 0xF, 0xF000]),
        ("1555", 16, [0x7C00, 0x3E0, 0x1F, 0x8000]),
        ("8888", 32, [0xFF0000, 0xFF00, 0xFF, 0xFF000000]),
        ("10-bit", 32, [0x3FF00000, 0xFFC00, 0x3FF, 0xC0000000]),
        ("no-green", 32, [0xFFFF0000, 0, 0xFFFF, 0]),
    ]:
        for compression, header_size, count in [(3, 40, 3), (6, 40, 4), (3, 124, 4)]:
            table = struct.pack(f"<{count}I", *masks[:count])
            data = bmp(7, 5, bits, compression, table, rows(bits), header_size)
            files[f"masks-{name}-{compression}-{header_size}"] = data
    return files
