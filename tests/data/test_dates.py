import numpy as np
import pytest

from fungiclef.data.annotations import read_annotations
from support import write_file


@pytest.mark.parametrize(
    "dates", [("2017-08-20T00:00:00", "2017-03-04"), ("20/08/2017", "04/03/2017"), ("8/20/17", "3/4/17")]
)
def test_day_month_order_is_inferred_from_column(dates, tmp_path):
    text = "filename,eventDate\na.jpg,{}\nb.jpg,{}\nc.jpg,\n".format(*dates)
    table = read_annotations(write_file(tmp_path / "table.csv", text))
    np.testing.assert_equal(table[["month", "day"]].to_numpy(), [[8, 20], [3, 4], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2019:09:04 10:30:00", (2019, 9, 4)),
        ("2019:09:04", (2019, 9, 4)),
        ("2019-09-04T23:30+02:00", (2019, 9, 4)),
        ("2019-09-04T10:00/2019-09-04T12:00", (2019, 9, 4)),
        ("2019-09-04/2019-09-06", (2019, 9, np.nan)),
        ("2019-09-04/06", (2019, 9, np.nan)),
        ("2019-09-28/10-04", (2019, np.nan, np.nan)),
        ("2019/09", (2019, 9, np.nan)),
        ("2019/09/04", (2019, 9, 4)),
        ("2019-09-00", (2019, 9, np.nan)),
        ("4.IX.2019", (2019, 9, 4)),
        ("4 Sep 2019", (2019, 9, 4)),
        ("20190904", (2019, 9, 4)),
        ("1567593000000", (2019, 9, 4)),
        ("0000:00:00 00:00:00", (np.nan,) * 3),
    ],
)
def test_date_fills_rows_without_month(text, expected, tmp_path):
    path = write_file(tmp_path / "table.csv", f"filename,month,eventDate\na.jpg,3,\nb.jpg,,{text}\n")
    table = read_annotations(path)
    np.testing.assert_equal(table[["year", "month", "day"]].to_numpy(), [[np.nan, 3, np.nan], expected])
