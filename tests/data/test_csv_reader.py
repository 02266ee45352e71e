"""Encodings, dialects and malformed files, read through `read_annotations`."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fungiclef.data.annotations import read_annotations
from fungiclef.data.csv_reader import format_spreadsheet_csv
from fungiclef.errors import UserError
from support import write_file

CLEAN_CSV = """gbifID,image_path,class_id,month,day,countryCode,Habitat,Latitude
3008822340,a.JPG,0,8,20,NA,bog,55.5
3008822341,b.JPG,1,,,DK,"park, old",
"""
EQUIVALENT_CSVS = {
    "semicolons": CLEAN_CSV.replace(",", ";").replace("park;", "park,").replace("55.5", "55,5"),
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "case": CLEAN_CSV.replace("gbifID", "GBIFID").replace("bog", "Bog").replace("DK", "dk"),
    "spaces": CLEAN_CSV.replace(",a.JPG,", " , a.JPG ,").replace("month", " month "),
    "title and blank rows": "Fungi export\n\n" + CLEAN_CSV.replace("55.5\n", "55.5\n,,,,,,,\n\n"),
    "code fence": f"```csv\n{CLEAN_CSV}```\n",
    "month names": CLEAN_CSV.replace(",8,", ",Aug,"),
    "floats": CLEAN_CSV.replace("340,", "340.0,").replace(",0,8,20", ",0.0,8.0,20.0"),
}


@pytest.mark.parametrize("text", EQUIVALENT_CSVS.values(), ids=EQUIVALENT_CSVS)
def test_formatting_variants_equal_clean_table(text, tmp_path):
    table = read_annotations(write_file(tmp_path / "variant.csv", text))
    pd.testing.assert_frame_equal(table, read_annotations(write_file(tmp_path / "clean.csv", CLEAN_CSV)))
    assert table[["observation", "country", "latitude"]].iloc[0].tolist() == ["3008822340", "na", 55.5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN_CSV.replace("3008822341", "3.0088E+09"), r"line 3: gbifID '3\.0088E\+09'"),
        ("filename,date\na.jpg,03/04/2017\n", "line 2: date '03/04/2017'"),
        (CLEAN_CSV.replace(",8,", ",13,"), "line 2: month '13'"),
        (CLEAN_CSV.replace("b.JPG", "a.JPG"), r"a\.JPG"),
        (CLEAN_CSV.replace("image_path", "picture"), "image_path.*picture"),
        (CLEAN_CSV.replace('old"', "old"), r"table\.csv.*quote"),
        ('filename,a,b\n1.jpg,"x,y\n2.jpg,p\n3.jpg,x,y\n4.jpg,x",y\n'.replace(",", "\t"), "line 2.*quote"),
        ("path,label\na.jpg,1\nb.jpg,2\nc.jpg,l\n", "line 4: label 'l'"),
        ("PK\x03\x04", r"table\.csv.*CSV UTF-8"),
        (CLEAN_CSV.splitlines()[0], r"table\.csv.*rows"),
    ],
    ids=["rounded id", "date", "range", "duplicate", "column", "quote", "tsv quote", "typo", "workbook", "empty"],
)
def test_malformed_table_raises_with_location(text, expected, tmp_path):
    with pytest.raises(UserError, match=expected):
        read_annotations(write_file(tmp_path / "table.csv", text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig", "utf-8"])
@pytest.mark.parametrize("name", ["Mycena inclinata (Fr.) Quél.", "Rørhat", "cèpe", "Grüner “Täubling”"])
def test_excel_encodings_are_detected_in_short_table(name, encoding, tmp_path):
    path = tmp_path / "table.txt"
    path.write_bytes(f"path\tlabel\r\na.jpg\t{name}\r\n".encode(encoding))
    assert read_annotations(path)["name"].tolist() == [name]


@pytest.mark.parametrize("name", ["\N{MINUS SIGN}3", "7 ℃", "Ã", "菌"])
def test_valid_utf8_takes_precedence(name, tmp_path):
    table = read_annotations(write_file(tmp_path / "table.csv", f"path,label\na.jpg,x {name}\n"))
    assert table["name"].tolist() == [f"x {name}"]


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("notes", [('"big one', "", 'cap 5"'), ('"big one', "", ""), ('"big" one', '"quoted"', "")])
def test_stray_quotes_do_not_merge_rows(notes, delimiter, tmp_path):
    text = "path,notes,label\n" + "".join(f"{index}.jpg,{note},{index}\n" for index, note in enumerate(notes))
    table = read_annotations(write_file(tmp_path / "table.csv", text.replace(",", delimiter)))
    assert table["label"].tolist() == [0, 1, 2]


def test_quoted_cell_may_contain_line_break(tmp_path):
    text = 'path,habitat,label\na.jpg,"old,\npark",0\nb.jpg,bog,1\n'
    assert read_annotations(write_file(tmp_path / "table.csv", text))["habitat"].tolist() == ["old, park", "bog"]


@given(
    rows=st.lists(
        st.tuples(st.integers(1, 2**53), st.integers(-1, 2000), st.text('abæ,;" ', max_size=8)), min_size=1, max_size=8
    ),
    delimiter=st.sampled_from(",;\t"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    decimals=st.sampled_from(["", ".0"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_dialect_round_trips(tmp_path_factory, rows, delimiter, line_terminator, decimals, quoting):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_terminator, quoting=quoting)
    writer.writerow(["observationID", "filename", "class_id", "habitat"])
    for index, (observation_id, label, habitat) in enumerate(rows):
        writer.writerow([f"{observation_id}{decimals}", f"{index}.jpg", f"{label}{decimals}", habitat])

    table = read_annotations(write_file(tmp_path_factory.getbasetemp() / "dialect.csv", buffer.getvalue()))
    expected = [[str(observation_id), label, " ".join(habitat.split())] for observation_id, label, habitat in rows]
    assert table[["observation", "label", "habitat"]].to_numpy().tolist() == expected


def test_spreadsheet_csv_escapes_formulas_and_round_trips(tmp_path):
    image_ids = ["=1+1.jpg", "-a.jpg", "'b.jpg", "plain.jpg"]
    text = format_spreadsheet_csv(pd.DataFrame({"image_path": image_ids, "class_id": -1}))
    assert text.splitlines()[1] == "'=1+1.jpg,-1"
    assert read_annotations(write_file(tmp_path / "table.csv", text))["image_id"].tolist() == image_ids
