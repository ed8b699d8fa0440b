#include "store/made_tars.h"

#include <fmt/format.h>

namespace lockstep::testing {

std::string tar_bytes(const std::vector<MadeMember>& members) {
  std::string tar;
  for (const MadeMember& member : members) {
    const bool is_link = member.type == '1' || member.type == '2';
    std::string header(512, '\0');
    const auto put = [&](size_t at, const std::string& text) {
      text.copy(&header[at], text.size());
    };
    put(0, member.name);
    put(100, "0000644");
    put(124, fmt::format("{:011o}", is_link ? 0 : member.bytes.size()));
    header[156] = member.type;
    if (is_link) put(157, member.bytes);
    put(257, "ustar");
    put(263, "00");
    tar += header + (is_link ? "" : member.bytes);
    tar.resize((tar.size() + 511) / 512 * 512);
  }
  return with_tar_checksums(tar + std::string(1024, '\0'));
}

std::string with_tar_checksums(std::string bytes) {
  for (size_t at = 0; at + 512 <= bytes.size(); at += 512) {
    if (bytes.compare(at + 257, 5, "ustar") != 0) continue;
    bytes.replace(at + 148, 8, 8, ' ');
    unsigned sum = 0;
    for (size_t i = at; i < at + 512; ++i) sum += static_cast<unsigned char>(bytes[i]);
    bytes.replace(at + 148, 7, fmt::format("{:06o}{}", sum, '\0'));
  }
  return bytes;
}

}  // namespace lockstep::testing
