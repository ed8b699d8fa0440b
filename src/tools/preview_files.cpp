// Writes a preview's sheet, sounds and page.

#include <algorithm>
#include <cctype>

#include "core/file_system.h"
#include "run/own_files.h"
#include "tools/html.h"
#include "tools/preview.h"

namespace lockstep {
namespace {

constexpr std::string_view kPreviewPageStart =
    "<!doctype html>\n<meta name=\"generator\" content=\"lockstep check --preview\">\n";
constexpr std::string_view kPreviewPageHead = R"(<meta charset="utf-8">
<title>Training samples</title>
<style>
body { font: 15px system-ui, sans-serif; margin: 16px }
main { display: flex; flex-wrap: wrap; gap: 24px }
section { display: table }
section div { display: table-caption; caption-side: bottom; overflow-wrap: anywhere }
figure { display: table-cell; min-width: 256px; padding-right: 4px }
figcaption { color: #666 }
p { margin: 2px 0 }
audio { width: 100% }
</style>
<h1>Training samples</h1>
)";

// A key is the user's text, which may be no good in a file's name or in an address.
std::string preview_sound_name(size_t sample, size_t number, std::string key) {
  const auto is_odd = [](unsigned char c) {
    return c >= 128 || (std::isalnum(c) == 0 && c != '_');
  };
  std::ranges::replace_if(key, is_odd, '_');
  return fmt::format("preview-{:02}-{}-{:.60}.wav", sample, number, key);
}

std::string preview_page(const Preview& preview) {
  std::string page = std::string(kPreviewPageStart) + std::string(kPreviewPageHead) + "<main>\n";
  const auto address = [](const Image& image) { return data_uri("image/png", encode_png(image)); };
  for (size_t i = 0; i < preview.samples.size(); ++i) {
    const PreviewSample& sample = preview.samples[i];
    page += "<section>";
    for (const auto& [title, picture] : sample.pictures) {
      page +=
          fmt::format(R"(<figure><figcaption>{0}</figcaption><img alt="{0}" src="{1}"></figure>)",
                      escape_html(title), address(picture));
    }
    page += sample.pictures.empty() ? "<figure></figure><div>" : "<div>";
    for (size_t number = 0; number < sample.sounds.size(); ++number) {
      const std::string& key = sample.sounds[number].first;
      page += fmt::format(R"(<audio controls title="{}" src="{}"></audio>)", escape_html(key),
                          preview_sound_name(i, number, key));
    }
    for (const std::string& caption : sample.captions)
      page += fmt::format("<p dir=\"auto\">{}</p>", escape_html(caption));
    page += "</div></section>\n";
  }
  page += "</main>\n<p>";
  for (const auto& [label, colour] : preview.mask_colours)
    page += fmt::format("<img alt=\"\" width=\"16\" src=\"{}\"> {}\n", address(colour), label);
  for (const std::string& note : preview.notes) page += fmt::format("<p>{}\n", escape_html(note));
  return page;
}

bool preview_may_replace(const fs::path& file) {
  if (!path_exists(file)) return true;
  if (file.extension() == ".html")
    return fs::is_regular_file(file) && read_file(file).starts_with(kPreviewPageStart);
  try {
    check_may_replace(file);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void remove_earlier_sounds(const fs::path& folder, const std::map<fs::path, std::string>& files) {
  for (const std::string& name : names_in_folder(folder)) {
    const fs::path file = folder / name;
    if (matches_pattern(R"(preview-??-*-*.wav)", name) && !files.contains(file) &&
        preview_may_replace(file)) {
      remove_file(file);
    }
  }
}

}  // namespace

void check_preview_path(const fs::path& path) {
  if (path.extension() == ".png" || fs::is_directory(path)) return;
  const std::string ending = path.extension().string();
  if (path_exists(path) || matches_any({".htm*", ".wav", ".jp*g", ".PNG", ".toml"}, ending))
    fail_input("--preview takes a folder or a file that ends in .png, but got {}", path.string());
}

std::string write_preview(const Preview& preview, const fs::path& path) {
  const bool sheet_only = path.extension() == ".png";
  const fs::path sheet = sheet_only ? path : path / "preview.png";
  std::map<fs::path, std::string> files;
  files[sheet] = mark_as_own(encode_png(contact_sheet(preview)));
  for (size_t i = 0; i < preview.samples.size() && !sheet_only; ++i) {
    size_t number = 0;
    for (const auto& [key, bytes] : preview.samples[i].sounds)
      files[path / preview_sound_name(i, number++, key)] = mark_as_own(bytes);
  }
  const size_t sounds = files.size() - 1;
  if (!sheet_only) files[path / "preview.html"] = preview_page(preview);
  for (const auto& [file, bytes] : files) {
    if (preview_may_replace(file)) continue;
    fail_input(
        "{} exists and is not lockstep's own, so it is not replaced; give --preview another "
        "path",
        file.string());
  }
  if (sheet.has_parent_path()) make_folder(sheet.parent_path());
  for (const auto& [file, bytes] : files) write_file(file, bytes, /*durable=*/false);
  std::string line =
      fmt::format("Preview of {} training samples: {}", preview.samples.size(), sheet.string());
  if (sheet_only) return line;
  remove_earlier_sounds(path, files);
  return fmt::format("{}, and {}{}", line, (path / "preview.html").string(),
                     sounds > 0 ? fmt::format(" with {} sounds", sounds) : "");
}

}  // namespace lockstep
