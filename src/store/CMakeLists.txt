# glibc has iconv, but a prefix with GNU's own hides glibc's header, which FindIconv does not notice.
find_library(ICONV_LIBRARY iconv)

lockstep_library(store
  PLAIN *.cpp pack/*.cpp table/*.cpp
  DEPENDS media
  LINKS lockstep_hdf5 ${ARCHIVE_LIBRARY} $<$<BOOL:${ICONV_LIBRARY}>:${ICONV_LIBRARY}>)
