"""No subject is in two splits, and no training row is later than a held-out one."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagebench import InputError, track_from_arrays, track_from_file, track_from_function

RNG = np.random.default_rng(0)
ROW = np.arange(400)
PATIENT = RNG.permutation(ROW // 10)
COIN = RNG.integers(0, 2, 400)
NOISE = RNG.normal(size=400)
SHUFFLED = RNG.permutation(400)
START = datetime.datetime(2023, 11, 5)


def written(tmp_path, kind="csv", **columns):
    """`mark` tells the rows apart."""
    columns, path = {"mark": ROW + 0.5, "y": NOISE} | columns, tmp_path / f"visits.{kind}"
    if kind == "npz":
        np.savez(path, **columns)
    else:
        getattr(pl.DataFrame(columns), f"write_{kind}")(path)
    return path


def read(path, **options):
    """With the rows of each split."""
    data = track_from_file(path, "y", standardize=False, **options).data
    return data, [x[:, 0].long().numpy() for x, _ in (data.train, data.validation, data.test)]


def assert_apart(ids, rows):
    groups = [set(ids[own].tolist()) for own in rows]
    assert all(groups) and sum(map(len, groups)) == len(set.union(*groups))


def assert_in_order(times, rows):
    assert times[rows[0]].max() < times[rows[1]].min() and times[rows[1]].max() < times[rows[2]].min()


def assert_same_partition(found, expected):
    assert np.array_equal(found.numpy()[:, None] == found.numpy(), expected[:, None] == expected)


@given(st.lists(st.integers(1, 60), min_size=3, max_size=30).filter(lambda sizes: sum(sizes) > 4))
def test_groups_of_any_sizes_stay_whole(sizes):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = np.arange(len(ids)) + 0.5
    data = track_from_arrays(x, x, groups=[f"p{i}" for i in ids], standardize=False).data
    rows = [x[:, 0].long().numpy() for x, _ in (data.train, data.validation, data.test)]
    assert_apart(ids, rows)
    assert sorted(np.concatenate(rows)) == list(range(len(ids)))
    groups = torch.arange(len(rows[2])) if data.test_groups is None else data.test_groups
    assert_same_partition(groups, ids[rows[2]])


def test_groups_keep_the_shares_of_splits_and_classes():
    data = track_from_arrays(NOISE, PATIENT < 10, groups=torch.from_numpy(PATIENT)).data
    counts = [y.bincount().tolist() for _, y in (data.train, data.validation, data.test)]
    assert counts == [[180, 60], [60, 20], [60, 20]]
    fresh = track_from_function(lambda seed: (NOISE, PATIENT < 10, PATIENT), task="classification")
    assert torch.equal(fresh.data(0).test[0], data.test[0])


def test_a_very_large_group_trains():
    for large in range(5):
        ids = np.where(large == ROW // 80, -1, ROW // 4)
        data = track_from_arrays(ids + NOISE / 100, NOISE, groups=ids, standardize=False).data
        assert (data.train[0] < -0.5).sum() == 80


@pytest.mark.parametrize(
    ("groups", "message"),
    [(ROW[1:], "one id for each of the 400"), (ROW % 2, "only 2, too few"), (ROW * np.nan, "nan")],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(InputError, match=message):
        track_from_arrays(NOISE, NOISE, groups=groups)


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz"])
@pytest.mark.parametrize("ids", [PATIENT, np.char.add("P-", PATIENT.astype(str))], ids=["numbers", "text"])
def test_ten_visits_of_each_patient_and_a_coin_for_a_label(tmp_path, kind, ids, capsys):
    path = written(tmp_path, kind, patient_id=ids, y=COIN[PATIENT])
    with pytest.raises(InputError, match=r"40 values in 400 rows.*group='patient_id'.*features="):
        read(path)
    for options in ({"group": "Patient_ID"}, {"ignore": "patient_id"}, {"features": "mark"}):
        data, rows = read(path, **options)
        assert_apart(PATIENT, rows)
        assert_same_partition(data.test_groups, PATIENT[rows[2]])
        assert data.info["features"] == ["mark"]
        assert ("share their split" in capsys.readouterr().err) == ("group" not in options)
    for options in ({"features": ["mark", "patient_id"]}, {"categories": "patient_id"}, {"group": False}):
        data, _ = read(path, **options)
        assert data.inputs > 1 and data.test_groups is None


@pytest.mark.parametrize(
    "columns",
    [
        *(
            {name: PATIENT % 8}
            for name in ["subject#", "ID", "PatientNo", "userid", "Participant", "speaker"]
        ),
        {"store_id": PATIENT},
        {"author": [f"{'abcdefgh'[i % 8]}{'uvwxyz'[i // 8]}" for i in PATIENT]},
        {"Proband": ROW // 10 + 1},
        {"больной": PATIENT + 1000, "y": COIN[PATIENT]},
        {"who": [f"w{i}" for i in PATIENT], "y": NOISE[PATIENT]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_an_id_is_known_by_its_name_or_its_values(tmp_path, columns):
    with pytest.raises(InputError, match=f"'{next(iter(columns))}' looks like a subject's id"):
        read(written(tmp_path, **columns))


@pytest.mark.parametrize(
    "columns",
    [
        {"city": [f"city {i}" for i in ROW // 10]},
        {"subject": np.array(["maths", "art", "law", "music", "latin"])[ROW % 5]},
        {"region_id": PATIENT % 8},
        {"group": PATIENT % 3},
        {"student": COIN},
        {"patient_age": 20 + ROW // 10},
        {"cost per patient": PATIENT},
        {"acid": PATIENT},
        {"age": PATIENT, "y": PATIENT > 25},
        {"rooms": PATIENT, "y": (PATIENT - 20.0) ** 2},
        {"year": 2007 + ROW // 40},
        {"hour": ROW % 24},
        {"date": 1 + ROW % 31},
        {"x": ROW},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_ordinary_columns_are_features_without_a_word(tmp_path, columns, capsys):
    data, rows = read(written(tmp_path, **columns), task="regression" if "age" not in columns else None)
    assert data.inputs > 1 and data.test_groups is None and rows[2].min() < 100
    assert not capsys.readouterr().err


def test_a_data_frames_column_of_ids_is_asked_about_too():
    frame = pl.DataFrame({"dose": NOISE, "patient_id": PATIENT})
    with pytest.raises(InputError, match=r"'patient_id' looks like a subject's id.*groups=False"):
        track_from_arrays(frame, COIN)
    assert track_from_arrays(frame, COIN, groups=False).data.inputs == 2
    data = track_from_arrays(frame.drop("patient_id"), COIN, groups=frame["patient_id"]).data
    assert data.test_groups.bincount().tolist() == [10] * 8


def test_copies_of_rows_make_no_column_an_id(tmp_path):
    path = written(tmp_path, mark=PATIENT + 0.5, income=SHUFFLED[PATIENT], y=COIN[PATIENT])
    assert_apart(ROW, read(path)[1])


def test_ids_in_other_spellings_are_one_group(tmp_path):
    for spellings in (("{:03}", "{}.0"), ("p{}", "P{}")):
        path = written(tmp_path, who=[spellings[row % 2].format(PATIENT[row]) for row in ROW])
        assert_apart(PATIENT, read(path, group="who")[1])


def test_a_rows_own_id_is_no_feature(tmp_path, capsys):
    path = written(tmp_path, PassengerId=SHUFFLED)
    assert read(path)[0].info["features"] == ["mark"] and "only names the rows" in capsys.readouterr().err
    assert read(path, features=["mark", "PassengerId"])[0].inputs == 2
    with pytest.raises(InputError, match=r"'Zeile' numbers the rows, which are sorted.*ignore=\['Zeile'\]"):
        read(written(tmp_path, Zeile=ROW + 1, y=np.array(["b", "c", "a", "d"])[ROW // 100]))


def dates(form, step=datetime.timedelta(days=1)):
    return [(START + int(place) * step).strftime(form) for place in SHUFFLED]


@pytest.mark.parametrize(
    "cells",
    [
        *map(dates, ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%A, %B %d, %Y", "%Y%m%d"]),
        *(dates(form, datetime.timedelta(days=31)) for form in ["%Y-%m", "%b %Y", "01/%m/%Y"]),
        dates("%Y-%m-%dT%H:%M:%S.%fZ", datetime.timedelta(milliseconds=7)),
        dates("%m/%d/%Y %I:%M %p", datetime.timedelta(hours=5)),
        [f"2024-03-05 {3 + i // 60 + i % 3:02}:{i % 60:02}{i % 3 - 1:+03}:00" for i in SHUFFLED],
        [f"{1900 + i // 4}Q{1 + i % 4}" for i in SHUFFLED],
        1.7e9 + SHUFFLED,
    ],
    ids=lambda cells: str(cells[0]),
)
def test_a_column_of_dates_in_any_order_splits_by_time(tmp_path, cells, capsys):
    data, rows = read(written(tmp_path, date=cells))
    assert SHUFFLED[np.concatenate(rows)].tolist() == ROW.tolist() and data.info["features"] == ["mark"]
    assert data.test_groups.tolist() == (np.arange(80) // 4).tolist()
    assert "split by the time in 'date'" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz"])
def test_one_day_stays_whole_and_a_date_that_is_left_out_still_orders(tmp_path, kind):
    day = SHUFFLED // 7
    path = written(tmp_path, kind, day=np.datetime64("2024-01-20") + day)
    for options in ({}, {"time": "day"}, {"ignore": "day"}):
        data, rows = read(path, **options)
        assert_in_order(day, rows)
        assert len(set(zip(day[rows[2]], data.test_groups.tolist(), strict=True))) == len(set(day[rows[2]]))
    assert day[read(path, ignore="day", time=False)[1][2]].min() < 10
    assert read(path, ignore="day", ordered=True)[1][2].tolist() == ROW[320:].tolist()


def test_any_numbers_can_be_the_time_and_a_birthday_is_none(tmp_path):
    path = written(tmp_path, visit=SHUFFLED - 99.5, birth_date=dates("%Y-%m-%d")[::-1])
    assert_in_order(SHUFFLED, read(path, time="visit", ignore="birth_date")[1])
    assert read(path, ignore="birth_date")[0].test_groups is None
    assert_in_order(ROW, read(written(tmp_path, Year=1600 + ROW))[1])
    assert track_from_arrays(NOISE, NOISE, ordered=True).data.test_groups.bincount().tolist() == [4] * 20


@pytest.mark.parametrize("in_turn", [True, False])
def test_groups_and_time_together(tmp_path, in_turn, capsys):
    times = -10 * PATIENT - ROW / 400 if in_turn else SHUFFLED
    _, rows = read(written(tmp_path, who=PATIENT, t=times), group="who", time="t")
    assert_apart(PATIENT, rows)
    assert_in_order(times, rows)
    assert (sum(map(len, rows)) == 400) == in_turn == ("left out" not in capsys.readouterr().err)


def test_a_rows_group_or_time_is_never_filled_in(tmp_path):
    path = written(tmp_path, who=["NA", *PATIENT[1:].astype(str)], date=["", *dates("%Y-%m-%d")[1:]])
    for options in ({"group": "who", "ignore": "date"}, {"ignore": "who"}):
        with pytest.raises(InputError, match=r"row 2, column '\w+': the row's (group|time) is missing"):
            read(path, **options)
        assert sorted(np.concatenate(read(path, missing="impute", **options)[1])) == ROW[1:].tolist()


DAYS = dates("%Y-%m-%d")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"on": [f"{1 + i % 12}/{1 + i % 11}/2024" for i in ROW]}, {}, "two ways.*2024-01-31"),
        ({"on": [f"13/01/{50 + i % 40}" for i in ROW]}, {}, "two ways"),
        ({"on": [*DAYS[:-1], "2024-02-30"]}, {}, "row 401, column 'on': '2024-02-30' is no date"),
        ({"on": ["spring"] * 400}, {"time": "on"}, "'spring' is no date"),
        ({"on": ROW % 2}, {"time": "on"}, "different times number only 2"),
        ({"on": DAYS}, {"time": False}, r"ignore=\['on'\].*time='on'"),
        ({"sent": DAYS, "paid": DAYS}, {}, "times in 'sent', 'paid'. Pass time="),
        ({"on": DAYS, "who": PATIENT}, {"group": "who"}, "times in 'on'"),
        ({"on": DAYS, "user": PATIENT}, {"ignore": "user"}, "group='user'"),
        ({}, {"group": "y"}, "both a target and the group"),
        ({"who": PATIENT}, {"group": "who", "features": "who"}, "both a feature and the group"),
        ({}, {"group": "who"}, "no column 'who'"),
        ({}, {"group": PATIENT}, "name of one column"),
    ],
)
def test_what_is_unclear_is_asked(tmp_path, columns, options, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, **columns), **options)
