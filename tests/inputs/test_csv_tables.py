"""Tables as people save them: the same result as a clean one, or a message that names the cause and the setting."""

import datetime as dt
from decimal import Decimal

import pytest

import shardmill

CLEAN = "zip,country,prix €,count\n02116,NA,1.5,NA\n10001,FR,2.25,3\n"
ROWS = {"zip": ["02116", "10001"], "country": ["NA", "FR"], "prix €": [1.5, 2.25], "count": [None, 3]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(cli, folder, tmp_path):
    def push(text, *options):
        (file := tmp_path / "Tableau été.CSV").write_bytes(text.encode() if isinstance(text, str) else text)
        result = cli("push", file, "--to", folder.location, *options)
        return result.err if result.code else shardmill.load(folder.location).to_table().to_pydict()

    return push


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
        "Sales report\n\n" + CLEAN,
        "Sales report\n" + CLEAN,
        "# made by a script\n" + CLEAN,
        "Sales report,,,\nJanuary,,,\n,,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",1.5,", ", 1.5 ,").replace("zip,", " zip ,"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "is not utf-8 text", ["--encoding", "cp1252"]),
        (CLEAN.encode("utf-16"), "Set `encoding`", ["--encoding", "utf-16"]),
        (
            CLEAN.replace("€", "").encode("utf-16-le"),
            "`encoding`",
            ["--encoding", "utf-16-le", "--rename", "prix=prix €"],
        ),
        (CLEAN.replace("\n10", "\n,,,\n10"), "line 3: this row is empty", ["--empty-rows", "skip"]),
        (
            SEMICOLONS.replace(";", "\t"),
            'line 2: "1,5" in column "prix €" can be read in more than one way',
            ["--decimal", ","],
        ),
        (CLEAN.partition("\n")[2], "`names` if there is none", ["--names", ",".join(ROWS)]),
        ("Report,by Finance\n" + CLEAN, "`skip_rows`", ["--skip-rows", "1"]),
    ],
)
def test_an_ambiguous_table_names_the_setting_that_resolves_it(read, text, message, options):
    assert message in read(text)
    assert read(text, *options) == ROWS


@pytest.mark.parametrize(
    ("cells", "mark", "expected"),
    [
        ("1.234", ".", 1.234),
        ("1.234", ",", 1234),
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234,5", ",", 1234.5),
        ("1 234,5", ",", 1234.5),
    ],
)
def test_a_separator_that_could_be_either_is_not_guessed(read, cells, mark, expected):
    assert "Set `decimal`" in read(f"a;x\nb;{cells}\n")
    assert read(f"a;x\nb;{cells}\n", "--decimal", mark)["x"] == [expected]


def test_text_that_only_looks_like_something_else_stays_as_it_is(read):
    cells = {
        "long": ["12345678901234567890123", "1"],
        "mixed": ["9007199254740993", "0.5"],
        "phone": ["+15551234", "+1"],
        "day": ["01/02/2026", "2026-01-05"],
        "word": ["null", "None"],
        "spaced": [" a ", 'say ""hi"",\nbye'],
    }
    text = ",".join(cells) + "".join("\n" + ",".join(f'"{column[row]}"' for column in cells.values()) for row in (0, 1))
    assert read(text) == cells | {"spaced": [" a ", 'say "hi",\nbye']}


def column_of(cells):
    return "id,x\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.5", "#DIV/0!"], ["--null-markers", "#DIV/0!"], [1.5, None]),
        (["1.5", "#DIV/0!"], ["--column", "x=string"], ["1.5", "#DIV/0!"]),
        (["1", "-", "-", "-", "2"], ["--null-markers", "-"], [1, None, None, None, 2]),
    ],
)
def test_a_word_among_numbers_is_refused_until_it_is_explained(read, folder, cells, options, expected):
    refusal = read(column_of(cells))
    assert f'line 3: column "x" holds numbers, but this cell is "{cells[1]}"' in refusal and options[0] in refusal
    assert folder.files() == {}
    assert read(column_of(cells), *options)["x"] == expected


@pytest.mark.parametrize(
    "cells", [["1984", "Dune", "Emma"], ["S", "M", "42", "S", "L"], ["10001", "02116", "94110", "SW1A 1AA"]], ids=str
)
def test_a_number_among_words_or_codes_is_text(read, cells):
    assert read(column_of(cells))["x"] == cells


def test_a_word_in_one_file_is_refused_among_the_numbers_of_others(cli, folder, tmp_path):
    for name, cell in {"a": "unknown", "b": "1.5", "c": "2.5"}.items():
        (tmp_path / f"{name}.csv").write_text(column_of([cell]))
    assert "a.csv, line 2: " in cli.error("push", tmp_path / "*.csv", "--to", folder.location)


FRUIT = "item,count,price\napple,2,0.1\npear,3,0.2\nplum,7,0.3\n"
FRUIT_ROWS = {"item": ["apple", "pear", "plum"], "count": [2, 3, 7], "price": [0.1, 0.2, 0.3]}


@pytest.mark.parametrize("last", ["Total,12,0.6", "GRAND TOTAL:,12,0.6\n,,", ",12,0.6", "Summe,12,", ",12,"])
def test_a_row_of_totals_is_refused_until_it_is_skipped(read, folder, last):
    refusal = read(FRUIT + last)
    assert "line 5: this last row holds the sums" in refusal and "--skip-footer" in refusal and folder.files() == {}
    assert read(FRUIT + last, "--skip-footer", "1") == FRUIT_ROWS


@pytest.mark.parametrize("last", ["Total,12", "Printed on Monday", "fig,Total,0.6"])
def test_any_other_refusal_of_a_footer_names_the_setting_too(read, last):
    assert "line 5: " in read(FRUIT + last) and "--skip-footer" in read(FRUIT + last)
    assert read(FRUIT + last, "--skip-footer", "1") == FRUIT_ROWS


@pytest.mark.parametrize(
    ("text", "options", "counts"),
    [
        (FRUIT + "Total,12,0.6", ["--skip-footer", "0"], [2, 3, 7, 12]),
        (FRUIT + "fig,12,0.6", [], [2, 3, 7, 12]),
        (FRUIT + "fig,12,", [], [2, 3, 7, 12]),
        (FRUIT + "Total,12,0.7", [], [2, 3, 7, 12]),
        ("item,count\napple,2\npear,3\n,5", [], [2, 3, 5]),
        ("item,count\napple,0\npear,0\nplum,0\n,0", [], [0, 0, 0, 0]),
        ("item,count,note\napple,1,\npear,2,\nplum,3,\nfig,6,", [], [1, 2, 3, 6]),
    ],
)
def test_a_last_row_that_is_no_total_is_data(read, text, options, counts):
    assert read(text, *options)["count"] == counts


@pytest.mark.parametrize("rows", [3, 20, 5000])
def test_a_header_that_its_column_repeats_may_be_a_row(read, rows):
    texts, labels = [f"review {row}" for row in range(rows)], [("pos", "neg")[row % 2] for row in range(rows)]
    text = "".join(f"{one},{label}\n" for one, label in zip(texts, labels, strict=True))
    assert "line 1: this may be a row and not the header" in read(text) and "--names" in read(text)
    assert read(text, "--names", "text,label") == {"text": texts, "label": labels}


def test_a_header_is_one_if_the_user_says_so_or_its_column_seldom_repeats_it(read, folder):
    assert read("kind\nkind\ncruel\n", "--skip-rows", "0") == {"kind": ["kind", "cruel"]}
    words = ["word", *(f"w{number}" for number in range(20))]
    assert read("\n".join(["word", *words]), "--allow-new-columns")["word"].count("word") == 1


def test_one_late_code_makes_the_whole_column_text(read):
    found = read("id,zip,ok\n" + "9223372036854775807,10001,TRUE\n" * 200_000 + "1,02116,false\n")
    assert (found["id"][0], found["zip"][0], found["zip"][-1], found["ok"][-1]) == (2**63 - 1, "10001", "02116", False)


def test_declared_columns_and_null_markers_settle_the_rest(read):
    declared = ["zip=string", "day=date32", "price=decimal(5, 2)"]
    options = [word for column in declared for word in ("--column", column)]
    found = read("zip,day,price,note\n10001,2026-01-05,1.10,?\n10002,?,?,\n", *options, "--null-markers", "?")
    assert found == {
        "zip": ["10001", "10002"],
        "day": [dt.date(2026, 1, 5), None],
        "price": [Decimal("1.10"), None],
        "note": [None, ""],
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3", "line 5: expected 2 fields as in the header, found 1"),
        ("3,c,d", "line 5: expected 2 fields as in the header, found 3"),
        ('3,"open\n4,e', "line 5: its quotes do not pair up"),
        ("three,c", 'line 5: column "id" is int32, which cannot hold "three"'),
    ],
)
def test_a_bad_row_gives_file_and_line_and_publishes_nothing(read, folder, row, message):
    assert f"Tableau été.CSV, {message}" in read(f'id,text\n1,"two\nlines"\n2,b\n{row}\n', "--column", "id=int32")
    assert folder.files() == {}


def test_a_title_that_nothing_sets_apart_may_be_the_header_of_one_column(read, folder):
    text = "address\nMain St, Springfield, USA\n12 High St, Oxford, UK\n"
    assert "line 1: this may be a title" in read(text) and "set `skip_rows` to 1" in read(text)
    assert read(text, "--delimiter", "|") == {"address": text.splitlines()[1:]}


def test_a_title_above_words_is_skipped_when_asked(read):
    assert "set `skip_rows` to 1" in read(text := "People\nname,city\nAda,London\n")
    assert read(text, "--skip-rows", "1") == {"name": ["Ada"], "city": ["London"]}


@pytest.mark.parametrize(
    ("flag", "sentences"), [("--no-quoted", ['"Come in.', 'Sit."']), ("--quoted", ["Come in.\t5\n2\tSit."])]
)
def test_a_quote_that_swallows_a_row_is_refused_until_quoting_is_named(read, flag, sentences):
    text = 'id\tsentence\tvotes\n1\t"Come in.\t5\n2\tSit."\t7\n'
    assert "line 3: this looks like a row" in read(text) and flag in read(text)
    assert read(text, flag)["sentence"] == sentences


def test_totals_above_the_lines_that_are_skipped_are_still_refused(read):
    text = FRUIT + "Total,12,0.6\n\nSource: the till\n"
    assert "line 5: this last row holds the sums" in read(text, "--skip-footer", "1")
    assert read(text, "--skip-footer", "2") == FRUIT_ROWS
