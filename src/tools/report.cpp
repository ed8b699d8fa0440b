#include "tools/report.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "core/embedded.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "tools/comparison.h"
#include "tools/html.h"
#include "tools/report_curves.h"
#include "tools/report_media.h"

namespace lockstep {

EmbeddedFile report_style();
EmbeddedFile report_chart_script();
EmbeddedFile report_page_script();

namespace {

constexpr std::string_view kReportStart = "<!DOCTYPE html>\n<!-- A report by lockstep. -->\n";
constexpr size_t kMostReportedRuns = 100;
constexpr double kMostMediaMegabytes = 1000;

void check_report_request(const ReportRequest& request) {
  if (request.runs.empty() || request.runs.size() > kMostReportedRuns) {
    fail_input("a report is of 1 to {} runs, but {} are named", kMostReportedRuns,
               request.runs.size());
  }
  if (!(request.media_megabytes >= 0) || request.media_megabytes > kMostMediaMegabytes) {
    fail_input("--media-mb must be 0 to {}, but is {}", kMostMediaMegabytes,
               request.media_megabytes);
  }
  if (fs::is_regular_file(request.out)) {
    const InputFile file(request.out);
    std::string start(std::min<uint64_t>(file.size(), kReportStart.size()), '\0');
    file.read(0, start.data(), start.size());
    if (start.empty() || start == kReportStart) return;
  }
  if (fs::exists(request.out)) {
    fail_input(
        "{} exists and is not a report, so it is not replaced; remove it, or use another --out",
        request.out.string());
  }
}

// The page may run its own scripts and show what it holds, and can do nothing else.
std::string report_policy() {
  const auto allowed = [](const EmbeddedFile& file) {
    const std::string uri = data_uri("", file.sha256);
    return fmt::format("'sha256-{}'", uri.substr(uri.find(',') + 1));
  };
  return fmt::format(
      "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; media-src data:; "
      "style-src {}; script-src {} {}",
      allowed(report_style()), allowed(report_chart_script()), allowed(report_page_script()));
}

// report_page.js puts the run's line before the name, and hides what has its `data-run`.
std::string run_label(const Comparison& comparison, size_t run) {
  return fmt::format(R"(<span class="run" data-key="{}">{}</span>)", run,
                     escape_html(comparison.runs[run].name));
}

std::string table_html(const Comparison& comparison, const std::vector<TableSection>& sections) {
  std::string html = R"(<div class="scroll"><table><thead><tr><td></td>)";
  for (size_t i = 0; i < comparison.runs.size(); ++i)
    html += fmt::format(R"(<th scope="col" data-run="{}">{}</th>)", i, run_label(comparison, i));
  html += "</tr></thead>\n";
  for (const TableSection& section : sections) {
    html += "<tbody>";
    if (!section.title.empty()) {
      html += fmt::format(R"(<tr class="title"><th scope="rowgroup" colspan="{}">{}</th></tr>)",
                          comparison.runs.size() + 1, escape_html(section.title));
    }
    for (const TableSection::Row& row : section.rows) {
      html += fmt::format(R"(<tr><th scope="row">{}</th>)", escape_html(row.label));
      for (size_t i = 0; i < row.cells.size(); ++i) {
        html += fmt::format(R"(<td data-run="{}">{}</td>)", i,
                            row.cells[i].empty() ? "–" : escape_html(row.cells[i]));
      }
      html += "</tr>\n";
    }
    html += "</tbody>";
  }
  return html + "</table></div>\n";
}

std::string recipes_html(const Comparison& comparison) {
  const bool is_alone = comparison.runs.size() == 1;
  std::string html;
  if (!comparison.differences.empty()) {
    html = table_html(comparison, {settings_section("", comparison.differences)});
  } else if (!is_alone) {
    html = R"(<p class="note">The recipes are the same.</p>)";
  }
  html += fmt::format(R"(<details><summary>{}</summary><div class="scroll"><table>)",
                      is_alone ? "The recipe's settings" : "The settings that all runs share");
  for (const TableSection::Row& row : settings_section("", comparison.shared).rows) {
    html += fmt::format("<tr><th scope=\"row\">{}</th><td>{}</td></tr>\n", escape_html(row.label),
                        escape_html(row.cells.front()));
  }
  return html + "</table></div></details>";
}

// Gathers the runs' pieces under the headings that they have in common.
class Gallery {
 public:
  void add(const Comparison& comparison, size_t run,
           const std::map<std::string, std::string>& pieces) {
    for (const auto& [heading, html] : pieces) {
      groups_[heading] += fmt::format("<article data-run=\"{}\"><h4>{}</h4>{}</article>\n", run,
                                      run_label(comparison, run), html);
    }
  }

  std::string html() const {
    std::string all;
    for (const auto& [heading, articles] : groups_)
      all += fmt::format(R"(<h3>{}</h3><div class="gallery">{}</div>)", escape_html(heading),
                         articles);
    return all;
  }

 private:
  std::map<std::string, std::string> groups_;
};

struct ReportMedia {
  Gallery samples;
  Gallery worst;
  int64_t left_out = 0;
};

// Each run has an equal share, and leaves what it does not use to those after it.
ReportMedia gather_media(const Comparison& comparison, double megabytes) {
  ReportMedia media;
  auto unused = static_cast<int64_t>(megabytes * 1e6);
  for (size_t i = 0; i < comparison.runs.size(); ++i) {
    const ComparedRun& run = comparison.runs[i];
    const int64_t share = unused / static_cast<int64_t>(comparison.runs.size() - i);
    const int64_t for_worst = fs::exists(run.folder / "worst") ? share / 3 : 0;
    MediaRoom room{share - for_worst};
    media.samples.add(comparison, i, samples_html(run, room));
    room.bytes += for_worst;
    media.worst.add(comparison, i, worst_items_html(run, room));
    unused -= share - room.bytes;
    media.left_out += room.left_out;
  }
  return media;
}

struct ReportSection {
  const char* id;
  const char* title;
  std::string html;
};

std::string page_html(const Comparison& comparison, const std::vector<ReportSection>& sections,
                      const std::vector<std::string>& notes, const std::string& curves) {
  std::string links;
  std::string body;
  for (const std::string& note : notes)
    body += fmt::format(R"(<p class="warning">{}.</p>)", escape_html(note));
  for (const auto& [id, title, html] : sections) {
    if (html.empty()) continue;
    links += fmt::format(R"(<a href="#{}">{}</a>)", id, title);
    body += fmt::format("<section id=\"{}\"><h2>{}</h2>\n{}</section>\n", id, title, html);
  }
  std::string legend;
  for (size_t i = 0; i < comparison.runs.size(); ++i) {
    legend += fmt::format(
        R"(<label><input type="checkbox" value="{}" checked autocomplete="off">{}</label>)", i,
        run_label(comparison, i));
  }
  const size_t others = comparison.runs.size() - 1;
  std::string title = escape_html(comparison.runs.front().name);
  if (others > 0) title += fmt::format(" and {} other run{}", others, others > 1 ? "s" : "");
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  return fmt::format(R"({0}<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{1}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{2}</title>
<style>{3}</style></head><body>
<header><h1>{2}</h1><p class="note">A report by lockstep, {4:%Y-%m-%d %H:%M} UTC</p></header>
<nav><div id="legend">{5}</div><div id="links">{6}</div></nav>
<main>{7}</main>
<script type="application/json" id="metrics">{8}</script>
<script>{9}</script>
<script>{10}</script>
</body></html>
)",
                     kReportStart, report_policy(), title, report_style().text, now, legend, links,
                     body, curves, report_chart_script().text, report_page_script().text);
}

}  // namespace

void write_report(const ReportRequest& request) {
  check_report_request(request);
  ReportCurves curves(request.runs.size());
  const Comparison comparison = compare_runs(
      request.runs, false, [&](size_t run, const MetricLine& line) { curves.add(run, line); });
  const ReportMedia media = gather_media(comparison, request.media_megabytes);
  std::vector<std::string> notes;
  if (media.left_out > 0) {
    notes.push_back(fmt::format("{} pictures or sounds are left out, to stay within --media-mb {}",
                                media.left_out, request.media_megabytes));
  }
  if (curves.is_incomplete())
    notes.push_back(fmt::format("Only the first {} metrics are drawn", ReportCurves::kMostMetrics));
  const std::string page =
      page_html(comparison,
                {{"results", "Results", table_html(comparison, result_sections(comparison))},
                 {"recipes", "Recipes", recipes_html(comparison)},
                 {"curves", "Curves", "<noscript>The curves need JavaScript.</noscript>"},
                 {"samples", "Samples", media.samples.html()},
                 {"worst", "Worst items", media.worst.html()}},
                notes, curves.json());
  make_folder(fs::absolute(request.out).parent_path());
  write_file(request.out, page);
  for (const std::string& note : notes) log::warning("{}", note);
  log::info("wrote {} ({})", request.out.string(), format_bytes(static_cast<double>(page.size())));
}

}  // namespace lockstep
