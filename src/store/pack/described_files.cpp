#include "store/pack/described_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <deque>

#include <memory>
#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "store/pack/file_column.h"
#include "store/pack/own_tables.h"

namespace lockstep {
namespace {

// One row of a table and the file that it names, or a file that has no row.
struct DescribedFile {
  NamedFile file;
  const MetadataTable* table = nullptr;
  int64_t row = 0;
  int64_t place = 0;
  bool has_offset = false;
  double offset = 0;
  std::optional<double> duration;
};

std::optional<double> seconds_in(const MetadataTable& table, int64_t row, std::string_view title) {
  const auto column = table.records.find_column(title);
  const std::string_view text = column ? table.records.cell(row, *column) : "";
  if (text.empty()) return std::nullopt;
  double seconds = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(std::to_address(text.begin()), end, seconds);
  if (result.ec == std::errc() && result.ptr == end && std::isfinite(seconds) && seconds >= 0) {
    return std::abs(seconds);  // This drops the sign of -0.
  }
  fail_input("{}: {} must be a number of seconds from 0, such as 1.5, but is '{:.80}'",
             table.place(row), title, text);
}

// The times stand before the extension, so that a partner is found by the same rule as a file's.
FilePart segment_of(const DescribedFile& row) {
  const std::string& name = row.file.name;
  const size_t dot = name.find_last_of("./");
  const size_t end = dot != std::string::npos && name[dot] == '.' ? dot : name.size();
  const std::string length = row.duration ? fmt::format("+{}", *row.duration) : "";
  return {fmt::format("{}@{}{}{}", name.substr(0, end), row.offset, length, name.substr(end)),
          row.offset, row.duration};
}

class Description {
 public:
  Description(const PackOptions& options, const Listing& listing, std::span<const int64_t> places,
              Source& source)
      : options_(options),
        listing_(listing),
        places_(places),
        source_(source),
        finder_(source.folder, listing, media_kind_of(options.kind)),
        rows_choose_(name_key_is_for_metadata(options)),
        is_named_(listing.files.size()),
        is_further_(listing.files.size()) {}

  void read(const fs::path& file) {
    const MetadataTable& table = tables_.emplace_back(
        read_metadata(file, options_.columns, finder_.index(), table_options(options_)));
    finder_.set_table(file, !options_.has_metadata_file() ||
                                std::ranges::any_of(table.records.columns(), is_file_name_title));
    // A test split often lacks the further files of the others.
    if (rows_choose_ && !options_.has_metadata_file() &&
        !table.column_with_key(options_.name_key)) {
      return log::warning("{} has no column {}, and is not read", file.string(), options_.name_key);
    }
    const std::optional<size_t> column = choose_file_column(table, finder_, options_);
    if (!column && options_.has_metadata_file()) {
      fail_input(
          "{}: no column names a file of this kind in {}. Check the source, or choose one of {} "
          "with --name-key; a table with no header needs --columns",
          file.string(), options_.source.string(), fmt::join(table.records.columns(), ", "));
    }
    if (!column) {
      return log::warning("{} names no file of this kind, and is not read", file.string());
    }
    if (const auto own = finder_.find(fs::absolute(file).native()); own.listed >= 0) {
      is_named_[own.listed] = true;
    }
    for (const std::string& title : table.records.columns()) source_.records.add_column(title);
    add_rows(table, *column);
  }

  bool has_rows() const { return !rows_.empty() || missing_ > 0; }

  void finish() {
    if (missing_ > 0) {
      log::warning("rows that name no file are ignored: {}, the first at {}",
                   format_count(missing_), first_missing_);
    }
    add_files_without_rows();
    std::ranges::stable_sort(rows_, {}, [](const DescribedFile& row) {
      return std::tie(row.file.name, row.offset, row.duration);
    });
    for (auto first = rows_.begin(); first != rows_.end();) {
      const auto end = std::find_if(first, rows_.end(), [&](const DescribedFile& row) {
        return row.file.name != first->file.name;
      });
      add_file({first, end});
      first = end;
    }
  }

 private:
  void add_rows(const MetadataTable& table, size_t column) {
    const FieldTable& records = table.records;
    const size_t leader = leading_column(table, column);
    const bool has_segments =
        options_.kind == StoreKind::kAudio && records.find_column("offset") &&
        (records.columns()[column] == "audio_filepath" || records.find_column("duration"));
    for (int64_t row = 0; row < records.rows(); ++row) {
      DescribedFile described{finder_.find(records.cell(row, column)), &table, row, ++rows_read_};
      if (!takes(described)) continue;
      NamedFile& file = described.file;
      if (leader != column) {
        std::string name = finder_.find(records.cell(row, leader)).name;
        if (!name.empty()) file.name = std::move(name);
      }
      if (file.name.empty()) file.name = fmt::format("row {}", rows_read_);
      if (has_segments) {
        const std::optional<double> offset = seconds_in(table, row, "offset");
        described.has_offset = offset.has_value();
        described.offset = offset.value_or(0);
        described.duration = seconds_in(table, row, "duration");
        if (described.duration == 0) described.duration.reset();  // NeMo means "to the end".
      }
      rows_.push_back(std::move(described));
    }
    for (size_t other = 0; other < records.columns().size(); ++other) {
      if (other == column || !is_file_name_title(records.columns()[other])) continue;
      for (int64_t row = 0; row < records.rows(); ++row) {
        const int64_t listed = finder_.find(records.cell(row, other)).listed;
        if (listed >= 0) is_further_[listed] = true;
      }
    }
  }

  // Whether the row becomes an item or a reject.
  bool takes(DescribedFile& row) {
    const NamedFile& file = row.file;
    if (!file.doubt.empty()) fail_input("{}: {}", row.table->place(row.row), file.doubt);
    if (file.listed >= 0) {
      is_named_[file.listed] = true;
      if (!options_.files.empty() || !options_.has_metadata_file())
        row.place = places_[file.listed];
      return places_[file.listed] > 0;
    }
    if (source_.is_one_file || !options_.files.empty()) return false;
    if (rows_choose_ || file.exists()) return true;
    if (missing_++ == 0) first_missing_ = row.table->place(row.row);
    return false;
  }

  // A table that was not asked for takes no item away, but for the further files that it names.
  void add_files_without_rows() {
    std::vector<std::string_view> without_row;
    int64_t further = 0;
    for (int64_t i = 0; i < std::ssize(listing_.files); ++i) {
      if (is_named_[i] || places_[i] == 0) continue;
      const std::string& name = listing_.files[i].name;
      if (!finder_.index().may_be_item(i)) {
        if (rows_choose_) ++source_.tallies["stray files"];
      } else if (is_further_[i]) {
        ++further;
        continue;
      } else {
        without_row.push_back(name);
      }
      if (!rows_choose_) rows_.push_back({.file = {i, name}, .place = places_[i]});
    }
    if (further > 0) source_.tallies["files of other columns"] = further;
    if (further > 0 && !rows_choose_) {
      log::warning(
          "files that another *_file_name column names are left out: {}. --name-key COLUMN packs "
          "them as a partner store, and --metadata none packs every file",
          format_count(further));
    }
    if (without_row.empty()) return;
    source_.tallies[rows_choose_ ? "files not in the table" : "files without a row"] =
        std::ssize(without_row);
    if (rows_choose_) return;
    log::warning(
        "files that have no row in the metadata are packed with empty fields: {}, such as {}. "
        "--metadata FILE packs only the files that FILE names",
        format_count(std::ssize(without_row)), printable(without_row[0]));
  }

  void refuse_unless_alike(const DescribedFile& a, const DescribedFile& b) const {
    if (a.table == nullptr || b.table == nullptr) {
      fail_input("two files would both be named {}; rename one", a.file.name);
    }
    const std::vector<std::string>& titles = a.table->records.columns();
    if (a.table == b.table &&
        a.table->records.texts(a.row, titles) == b.table->records.texts(b.row, titles)) {
      return;
    }
    fail_input(
        "{}: {} has another row at {}, but an item has one. Keep one, or join them as a JSON "
        "list{}{}",
        b.table->place(b.row), a.file.name, a.table->place(a.row),
        options_.kind == StoreKind::kAudio ? "; segments need the columns offset and duration" : "",
        options_.has_metadata_file() ? "" : "; --metadata none packs the files without the table");
  }

  // `rows` all give their item the same name, and are in order of time.
  void add_file(std::span<const DescribedFile> rows) {
    const NamedFile& named = rows[0].file;
    SourceFile& file = source_.files.emplace_back();
    if (named.listed >= 0) {
      file = {listing_.files[named.listed]};
      if (file.name != named.name) file.path = source_.folder / file.name;
    } else if (named.exists()) {
      file = {describe_file(named.outside)};
      file.path = named.outside;
    } else {
      file.problem = kMissingFile;
    }
    file.name = named.name;
    file.place_in_list = rows[0].place;
    file.is_chosen = rows[0].table != nullptr;
    const bool is_cut = std::ranges::any_of(rows, &DescribedFile::has_offset);
    for (size_t i = 0; i < rows.size(); ++i) {
      const DescribedFile& row = rows[i];
      const bool is_new_segment =
          i > 0 && is_cut && row.file.listed == named.listed && row.file.outside == named.outside &&
          (row.offset != rows[i - 1].offset || row.duration != rows[i - 1].duration);
      if (i > 0 && !is_new_segment) {
        refuse_unless_alike(rows[i - 1], row);
        continue;
      }
      if (is_cut) file.parts.push_back(segment_of(row));
      if (row.table == nullptr) {
        source_.records.add_row();
      } else {
        source_.records.add_row(row.table->records, row.row);
      }
    }
  }

  const PackOptions& options_;
  const Listing& listing_;
  std::span<const int64_t> places_;
  Source& source_;
  FileFinder finder_;
  bool rows_choose_;
  std::deque<MetadataTable> tables_;
  std::vector<DescribedFile> rows_;
  std::vector<bool> is_named_;  ///< For each listed file, whether a row names it or it is a table.
  std::vector<bool> is_further_;  ///< Whether another column of files names it.
  int64_t rows_read_ = 0;
  int64_t missing_ = 0;
  std::string first_missing_;
};

}  // namespace

bool describe_files(const PackOptions& options, const Listing& listing,
                    std::span<const int64_t> places, Source& source) {
  if (options.has_metadata_file() && !path_exists(options.metadata)) {
    fail_input("--metadata takes '{}' or a file, and there is no file {}", kNoMetadata,
               options.metadata);
  }
  if (options.rows || options.metadata == kNoMetadata) return false;
  if (options.metadata.empty() && (source.is_one_file || !options.member.empty())) return false;
  const std::vector<fs::path> tables = options.has_metadata_file()
                                           ? std::vector<fs::path>{options.metadata}
                                           : find_own_tables(options, listing);
  if (tables.empty()) return false;
  Description description(options, listing, places, source);
  for (const fs::path& table : tables) {
    try {
      description.read(table);
    } catch (const InputError& error) {
      if (options.has_metadata_file()) throw;
      fail_input("{}. With --metadata none the table is not read", error.what());
    }
  }
  if (!description.has_rows()) {
    if (options.has_metadata_file()) {
      fail_input("{} names none of the files to pack", options.metadata);
    }
    if (name_key_is_for_metadata(options)) {
      fail_input("no table in {} names a file in a column {}", options.source.string(),
                 options.name_key);
    }
    source.records = {};
    return false;
  }
  description.finish();
  return true;
}

}  // namespace lockstep
