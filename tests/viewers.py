"""A run as TensorBoard reads it, and its report as a browser shows it."""

import html
import json
import re

from cluster import require
from conftest import BRAID, ROOT, run

READER = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[each.step, each.value] for each in events.Scalars(tag)] for tag in tags}))
"""

# The report forbids scripts, so a page around it does the measuring.
INSPECTOR = """<iframe src="report.html" width="1000" height="3000"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (query, from = page) => [...from.querySelectorAll(query)];
  const box = (element) => element.getBoundingClientRect();
  const isOutside = (inner, outer) => inner.left < outer.left - 1 || inner.right > outer.right + 1 ||
                                      inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
  document.body.textContent = JSON.stringify({
    title: page.title, heading: all("h1")[0].textContent, text: page.body.innerText,
    tags: [...new Set(all("*").map((each) => each.localName))],
    fetched: frames[0].performance.getEntriesByType("resource").length,
    figures: Object.fromEntries(all("svg").map((svg) => [svg.ariaLabel, {
      points: all("polyline", svg).map((line) => line.points.length),
      marks: all("path > title", svg).map((title) => [title.parentNode.classList[0], title.textContent]),
      spans: all("rect > title", svg).map((title) => title.textContent),
      labels: all("text", svg).map((label) => label.textContent),
      strays: all("text, polyline, rect", svg)
        .filter((each) => box(each).width && isOutside(box(each), box(svg))).length,
    }])),
  });
};
</script>"""


def tensorboard_scalars(folder):
    return json.loads(
        run([ROOT / "scripts/with-references", "python", "-c", READER, folder / "tensorboard"]).stdout
    )


def shown_report(folder):
    run([BRAID, "report", folder])
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={folder.parent}/browser", (folder / "inspector.html").as_uri()]
    # Chromium calls home unless it has no network.
    page = run(["unshare", "--user", "--map-root-user", "--net", *require("chromium"), *flags]).stdout
    shown = json.loads(html.unescape(re.search(r"<body>(.*)</body>", page, re.S)[1]))
    assert shown["fetched"] == 0
    assert not any(figure["strays"] for figure in shown["figures"].values())
    return shown
