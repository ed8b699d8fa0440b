# glibc has iconv, but a prefix with GNU's own hides glibc's header, which FindIconv does not notice.
find_library(ICONV_LIBRARY iconv)

lockstep_library(media
  PLAIN *.cpp
  TORCH tensor/*.cpp
  DEPENDS core
  LINKS PkgConfig::sndfile PkgConfig::flac PkgConfig::soxr PkgConfig::webp JPEG::JPEG PNG::PNG
        PkgConfig::mpg123 PkgConfig::ogg ZLIB::ZLIB ${ZIP_LIBRARY}
        $<$<BOOL:${ICONV_LIBRARY}>:${ICONV_LIBRARY}>)
