lockstep_library(media
  PLAIN *.cpp
  DEPENDS core
  LINKS PkgConfig::sndfile PkgConfig::flac PkgConfig::soxr PkgConfig::webp JPEG::JPEG PNG::PNG
        PkgConfig::mpg123 PkgConfig::ogg ZLIB::ZLIB ${ZIP_LIBRARY} ${TIFF_LIBRARY})
