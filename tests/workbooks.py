"""Writing small xlsx files, with cells of each type."""

import datetime
import zipfile
from xml.sax.saxutils import escape

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"


def _cell(place, value):
    match value:
        case None:
            return ""
        case bool():
            return f'<c r="{place}" t="b"><v>{int(value)}</v></c>'
        case int() | float():
            return f'<c r="{place}"><v>{value}</v></c>'
        case datetime.date():
            return f'<c r="{place}" s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        case "#N/A":
            return f'<c r="{place}" t="e"><v>{value}</v></c>'
    text = f'<t xml:space="preserve">{escape(value)}</t>'
    return f'<c r="{place}" t="inlineStr"><is>{text}</is></c>'


def _sheet(rows, merged):
    lines = "".join(
        f'<row r="{line}">'
        + "".join(_cell(f"{chr(65 + n)}{line}", value) for n, value in enumerate(row))
        + "</row>"
        for line, row in enumerate(rows, start=1)
    )
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    return f"<worksheet {_MAIN}><sheetData>{lines}</sheetData>{merges}</worksheet>"


def _relations(targets):
    listed = "".join(
        f'<Relationship Id="r{n}" Type="{_OFFICE}/{kind}" Target="{target}"/>'
        for n, (kind, target) in enumerate(targets, start=1)
    )
    return f'<Relationships xmlns="{_PACKAGE}/relationships">{listed}</Relationships>'


def write_workbook(path, merged=None, **sheets):
    """A sheet whose name starts with `hidden` is hidden."""
    names = "".join(
        f'<sheet name="{name}" sheetId="{n}" r:id="r{n}" '
        f'state="{"hidden" if name.startswith("hidden") else "visible"}"/>'
        for n, name in enumerate(sheets, start=1)
    )
    files = {f"worksheets/sheet{n}.xml": rows for n, rows in enumerate(sheets.values(), start=1)}
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("[Content_Types].xml", f'<Types xmlns="{_PACKAGE}/content-types"/>')
        book.writestr("_rels/.rels", _relations([("officeDocument", "xl/workbook.xml")]))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook {_MAIN} xmlns:r="{_OFFICE}"><sheets>{names}</sheets></workbook>',
        )
        book.writestr(
            "xl/_rels/workbook.xml.rels",
            _relations([*(("worksheet", name) for name in files), ("styles", "styles.xml")]),
        )
        formats = '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs>'
        book.writestr("xl/styles.xml", f"<styleSheet {_MAIN}>{formats}</styleSheet>")
        for name, rows in files.items():
            book.writestr(f"xl/{name}", _sheet(rows, merged))
    return path
