#include "store/table/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "core/error.h"
#include "core/text.h"

namespace lockstep {
namespace {

constexpr uint64_t kMaxTextFileBytes = 2'000'000'000;

std::string encoding_by_mark(std::string_view bytes, const std::string& otherwise) {
  using namespace std::string_view_literals;
  constexpr std::array kMarks = {
      std::pair{"\xef\xbb\xbf"sv, "UTF-8"}, std::pair{"\xff\xfe\0\0"sv, "UTF-32LE"},
      std::pair{"\0\0\xfe\xff"sv, "UTF-32BE"}, std::pair{"\xff\xfe"sv, "UTF-16LE"},
      std::pair{"\xfe\xff"sv, "UTF-16BE"}};
  for (const auto& [mark, name] : kMarks) {
    if (bytes.starts_with(mark)) return name;
  }
  return otherwise;
}

// The text up to the first byte that is not valid, and whether that is all of it.
std::pair<std::string, bool> convert_to_utf8(std::string& bytes, const std::string& encoding) {
  void* const opened = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    fail_input("'{}' is no known encoding; `iconv --list` names them, such as windows-1252",
               encoding);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text;
  std::string piece(size_t{1} << 16U, '\0');
  char* in = bytes.data();
  size_t in_left = bytes.size();
  for (bool is_done = false; !is_done;) {
    // The last call has no input, and flushes what the converter holds back.
    is_done = in_left == 0;
    char* out = piece.data();
    size_t out_left = piece.size();
    const bool is_valid =
        iconv(opened, is_done ? nullptr : &in, &in_left, &out, &out_left) != SIZE_MAX ||
        errno == E2BIG;
    text.append(piece.data(), out);
    if (!is_valid) return {std::move(text), false};
  }
  return {std::move(text), true};
}

// Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
std::string with_plain_lines(std::string_view raw) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  raw = raw.substr(0, raw.find_last_not_of(std::string_view("\0\x1a", 2)) + 1);
  std::string text;
  text.reserve(raw.size());
  while (!raw.empty()) {
    const bool is_mark = raw.starts_with(kByteOrderMark);
    if (!is_mark && !raw.starts_with("\r\n")) text += raw[0] == '\r' ? '\n' : raw[0];
    raw.remove_prefix(is_mark ? kByteOrderMark.size() : 1);
  }
  return text;
}

}  // namespace

std::string read_text_file(const fs::path& file, const TextEncoding& encoding) {
  if (InputFile(file).size() > kMaxTextFileBytes) {
    fail_input("{} has more than {}, which is too much for a list, table or recipe", file.string(),
               format_bytes(kMaxTextFileBytes));
  }
  std::string bytes = read_file(file);
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\xd0\xcf\x11\xe0")) {
    fail_input("{} is a workbook or an archive, not text; save it as CSV", file.string());
  }
  const std::string name = encoding_by_mark(bytes, encoding.name);
  const auto [raw, is_whole] = convert_to_utf8(bytes, name);
  std::string text = with_plain_lines(raw);
  const size_t zero = text.find('\0');
  if (is_whole && zero == std::string::npos) return text;
  fail_input("{}:{}: the file's encoding is not {}; save it as UTF-8{}", file.string(),
             1 + std::ranges::count(std::string_view(text).substr(0, zero), '\n'), name,
             encoding.option.empty()
                 ? ""
                 : fmt::format(", or name its encoding, such as {} {}", encoding.option,
                               zero == std::string::npos ? "windows-1252" : "utf-16le"));
}

}  // namespace lockstep
