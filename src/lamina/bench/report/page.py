"""One HTML page that needs no network."""

from collections.abc import Mapping

import jinja2

from lamina.bench.compare import Comparison
from lamina.bench.profile_tree import HEADER, profiles
from lamina.bench.report import charts
from lamina.bench.report.serving_charts import rate_charts
from lamina.bench.results import Results
from lamina.bench.summary import remarks, summary
from lamina.bench.tables import tables_of


def html(files: Mapping[str, Results], comparison: Comparison | None) -> str:
    loader = jinja2.PackageLoader("lamina.bench.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    sections = [
        {
            "name": name,
            "summary": summary(results),
            "tables": tables_of(results),
            "remarks": remarks(results),
            "charts": _charts_of(results),
            "profiles": [(profile, list(charts.time_per_layer(profile))) for profile in profiles(results)],
        }
        for name, results in files.items()
    ]
    template = templates.get_template("page.html")
    return template.render(sections=sections, comparison=comparison, charts=charts, profile_header=HEADER)


def _charts_of(results: Results) -> list[charts.Chart]:
    if results.kind == "serving":
        return list(rate_charts(results))
    return [*charts.curves(results), *charts.roofline(results)]
