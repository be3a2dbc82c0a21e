"""Uploads a CSV file and downloads a table, a chart and a workbook.

    python end_to_end.py CSV OUTPUT_DIRECTORY

scripts/check-packages runs this against installed packages.
"""

import sys
import zipfile
from pathlib import Path

import cellblock

source, output_directory = map(Path, sys.argv[1:])

with cellblock.Session() as session:
    session.upload(source, "penguins.csv")
    table = session.execute(
        "import pandas as pd\n"
        "masses = pd.read_csv('penguins.csv').groupby('species')[['body_mass_g']].mean()\n"
        "masses"
    ).raise_for_status()
    chart = session.execute("masses.plot.bar(title='体重');").raise_for_status()
    report = session.execute("masses.to_excel('masses.xlsx')").raise_for_status()
    [image] = chart.save_images(output_directory)
    workbook = session.download(report.files[0].path, output_directory)

assert "Gentoo" in table.text and "text/html" in [entry.type for entry in table.results]
assert image.read_bytes().startswith(b"\x89PNG") and not chart.stderr, chart.stderr
with zipfile.ZipFile(workbook) as archive:
    assert any(b"Gentoo" in archive.read(name) for name in archive.namelist())
print(table.text, image, workbook, sep="\n")
