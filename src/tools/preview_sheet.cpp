// Lays a preview's pictures and captions out as one picture.

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "core/text.h"
#include "core/utf8.h"
#include "tools/preview.h"

namespace lockstep {
namespace {

// The characters 32 to 126, and then a box for all others. Each is nine rows of five dots, a row
// being one digit in base 32, and a space.
constexpr std::string_view kSheetFont =
    "000000000 444440400 aaa000000 aavavaa00 4fke5u400 pp248jj00 8kk8lid00 444000000 "
    "248884200 842224800 0level000 044v44000 00000cc48 000e00000 00000cc00 122488g00 "
    "ehjlphe00 4ck444v00 eh168gv00 eh161he00 26aiv2200 vgu11he00 egguhhe00 v12244400 "
    "ehhehhe00 ehhf11e00 00cc0cc00 00cc0cc48 024842000 00v0v0000 084248000 eh1240400 "
    "ehnlngf00 4ahhvhh00 uhhuhhu00 fgggggf00 uhhhhhu00 vgguggv00 vgguggg00 fggjhhf00 "
    "hhhvhhh00 v44444v00 71111he00 hikokih00 ggggggv00 hrllhhh00 hppljjh00 ehhhhhe00 "
    "uhhuggg00 ehhhhle10 uhhuihh00 fgge11u00 v44444400 hhhhhhe00 hhhaa4400 hhhllrh00 "
    "hha4ahh00 hha444400 v1248gv00 e88888e00 g88422100 e22222e00 4ah000000 0000000v0 "
    "840000000 00e1fhf00 gguhhhu00 00fgggf00 11fhhhf00 00ehvgf00 78u888800 00fhhhf1e "
    "gguhhhh00 40c444e00 2062222ic ggiksih00 c44444300 00ullll00 00uhhhh00 00ehhhe00 "
    "00uhhhugg 00fhhhf11 00noggg00 00fge1u00 88u888700 00hhhhf00 00hhaa400 00hllla00 "
    "00ha4ah00 00hhhhf1e 00v248v00 344844300 444444440 o44244o00 008l20000 vhhhhhv00 ";
constexpr char kUnknownLetter = 127;
constexpr int64_t kDot = 2;  // The side of a dot, in pixels.
constexpr int64_t kLetterWidth = 6 * kDot;
constexpr int64_t kLineHeight = 11 * kDot;

constexpr int64_t kSheetWidth = 1700;
constexpr int64_t kNarrowestCell = 26 * kLetterWidth;
constexpr int64_t kSheetGap = 16;
constexpr size_t kMostCaptionLines = 8;
constexpr size_t kMostLegendEntries = 256;

Image white_sheet(int64_t width, int64_t height) {
  return {width, height, std::vector<uint8_t>(width * height * 3, 255)};
}

void paste_on_sheet(Image& sheet, const Image& part, int64_t left, int64_t top) {
  for (int64_t y = 0; y < part.height; ++y) {
    std::copy_n(part.pixels.begin() + (y * part.width * 3), part.width * 3,
                sheet.pixels.begin() + ((((top + y) * sheet.width) + left) * 3));
  }
}

// Puts the parts side by side, and starts a new row before one that would reach beyond `width`.
Image flow_in_rows(const std::vector<Image>& parts, int64_t width, int64_t gap) {
  std::vector<std::array<int64_t, 2>> places;
  int64_t left = 0;
  int64_t top = 0;
  int64_t right = 0;
  int64_t bottom = 0;
  for (const Image& part : parts) {
    if (left > 0 && left + part.width > width) {
      left = 0;
      top = bottom + gap;
    }
    places.push_back({left, top});
    right = std::max(right, left + part.width);
    bottom = std::max(bottom, top + part.height);
    left += part.width + gap;
  }
  Image sheet = white_sheet(right, bottom);
  for (size_t i = 0; i < parts.size(); ++i)
    paste_on_sheet(sheet, parts[i], places[i][0], places[i][1]);
  return sheet;
}

Image stack_in_column(const std::vector<Image>& parts, int64_t gap = 0) {
  return flow_in_rows(parts, 0, gap);
}

// Breaks `text` into lines of the font's letters, at spaces where it can.
std::vector<std::string> sheet_lines(std::string_view text, size_t columns) {
  const std::string shown = printable(text);
  std::string letters;
  for (size_t i = 0; i < shown.size() && letters.size() <= columns * kMostCaptionLines;) {
    const size_t bytes = std::max<size_t>(utf8_length(std::string_view(shown).substr(i)), 1);
    letters += bytes == 1 && shown[i] >= ' ' ? shown[i] : kUnknownLetter;
    i += bytes;
  }
  std::vector<std::string> lines;
  while (letters.size() > columns && lines.size() + 1 < kMostCaptionLines) {
    const size_t space = letters.rfind(' ', columns);
    const bool at_space = space != std::string::npos && space > columns / 3;
    lines.push_back(letters.substr(0, at_space ? space : columns));
    letters.erase(0, at_space ? space + 1 : columns);
  }
  lines.push_back(letters.size() > columns ? letters.substr(0, columns - 3) + "..." : letters);
  return lines;
}

Image lettered(std::string_view text, int64_t width, uint8_t grey = 0) {
  const std::vector<std::string> lines = sheet_lines(text, width / kLetterWidth);
  Image sheet = white_sheet(width, std::ssize(lines) * kLineHeight);
  const Image dot{kDot, kDot, std::vector<uint8_t>(kDot * kDot * 3, grey)};
  for (int64_t line = 0; line < std::ssize(lines); ++line) {
    for (int64_t place = 0; place < std::ssize(lines[line]); ++place) {
      for (int64_t row = 0; row < 9; ++row) {
        const char digit = kSheetFont[(int64_t{10} * (lines[line][place] - ' ')) + row];
        const int dots = digit <= '9' ? digit - '0' : digit - 'a' + 10;
        for (int column = 0; column < 5; ++column) {
          if (((dots >> (4 - column)) & 1) == 0) continue;
          paste_on_sheet(sheet, dot, (place * kLetterWidth) + (column * kDot),
                         (line * kLineHeight) + ((row + 1) * kDot));
        }
      }
    }
  }
  return sheet;
}

Image sheet_cell(const PreviewSample& sample, size_t number) {
  std::vector<Image> pictures;
  for (const auto& [title, picture] : sample.pictures) {
    const Image heading = lettered(title, std::max(picture.width, 12 * kLetterWidth), 110);
    pictures.push_back(stack_in_column({heading, picture}));
  }
  std::vector<Image> parts = {flow_in_rows(pictures, kSheetWidth, 4)};
  const int64_t width = std::max(parts.front().width, kNarrowestCell);
  for (const std::string& caption : sample.captions) {
    const bool is_first = &caption == sample.captions.data();
    parts.push_back(lettered(is_first ? fmt::format("{}. {}", number, caption) : caption, width));
  }
  return stack_in_column(parts, 2);
}

Image sheet_legend(const Preview& preview, int64_t width) {
  std::vector<Image> entries;
  for (const auto& [label, colour] : preview.mask_colours) {
    if (entries.size() == kMostLegendEntries) break;
    Image swatch = white_sheet(kLineHeight, kLineHeight);
    for (int64_t i = 0; i < kLineHeight * kLineHeight; ++i)
      paste_on_sheet(swatch, colour, i % kLineHeight, i / kLineHeight);
    const std::string text = std::to_string(label);
    const Image name = lettered(text, std::max<int64_t>(std::ssize(text), 3) * kLetterWidth);
    entries.push_back(flow_in_rows({swatch, name}, width, 6));
  }
  return flow_in_rows(entries, width, kSheetGap);
}

}  // namespace

Image contact_sheet(const Preview& preview) {
  std::vector<Image> cells;
  for (const PreviewSample& sample : preview.samples)
    cells.push_back(sheet_cell(sample, cells.size()));
  std::vector<Image> parts = {flow_in_rows(cells, kSheetWidth, kSheetGap)};
  const int64_t width = parts.front().width;
  if (!preview.mask_colours.empty()) parts.push_back(sheet_legend(preview, width));
  for (const std::string& note : preview.notes) parts.push_back(lettered(note, width, 110));
  const Image content = stack_in_column(parts, kSheetGap);
  Image sheet = white_sheet(content.width + (2 * kSheetGap), content.height + (2 * kSheetGap));
  paste_on_sheet(sheet, content, kSheetGap, kSheetGap);
  return sheet;
}

}  // namespace lockstep
