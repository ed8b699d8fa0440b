lockstep_library(tools COLD PLAIN curve.cpp summary_text.cpp report_curves.cpp TORCH *.cpp DEPENDS infer)
lockstep_embed(lockstep_tools_plain report_style report.css)
lockstep_embed(lockstep_tools_plain report_chart_script report_chart.js)
lockstep_embed(lockstep_tools_plain report_page_script report_page.js)
