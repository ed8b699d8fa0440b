// An input is a container of sound or video. Its sizes are checked by lockstep before ffmpeg, which
// is never started here, decodes it.
#include "fuzz/target.h"
#include "media/containers.h"

namespace lockstep::fuzz {
namespace {

bool run_containers(std::string_view input) {
  const Format format = sniff_format(input);
  const auto read = [&](uint64_t offset, size_t count) {
    require(offset <= input.size() && count <= input.size() - offset, "reads stay in the file");
    return std::string(input.substr(offset, count));
  };
  return is_for_ffmpeg(format) &&
         accepts([&] { require_whole_container(format, input.size(), read); });
}

std::vector<std::string> container_seeds() {
  return {
      big(4, {12}) + "ftypM4A " + big(4, {8}) + "moof" + big(4, {1}) + "mdat" + big(8, {18}) + "ab",
      big(4, {0x1a45dfa3}) + big(1, {0x81, 0}) + big(4, {0x18538067}) + big(2, {0x4002}) + "ab",
      "RIFF" + little(4, {26}) + "AVI LIST" + little(4, {14}) + "movi00wb" + little(4, {2}) + "ab",
      "caff" + big(2, {1, 0}) + "desc" + big(8, {2}) + "ab" + "data" + big(8, {UINT64_MAX}) + "ab"};
}

}  // namespace

Target containers_target() {
  return {"containers",
          run_containers,
          container_seeds,
          {"ftyp", "moov", "moof", "mdat", "LIST", "\x18\x53\x80\x67", "\xff\xff\xff\xff"}};
}

}  // namespace lockstep::fuzz
