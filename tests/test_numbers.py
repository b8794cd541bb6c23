from decimal import Decimal

import pytest
from babel.numbers import format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st
from unicode_rbnf import RbnfEngine

from metalearn.tasks.numbers import asked_unit, find_numbers, plain

LANGUAGES = ["en", "de", "es", "fr", "zh", "fa"]
FRAMES = {
    "en": "They saw {} birds.",
    "de": "Sie sahen {} Vögel.",
    "es": "Vieron {} aves.",
    "fr": "Ils ont vu {} oiseaux.",
    "zh": "他们看到{}只鸟。",
    "fa": "آن‌ها {} پرنده دیدند.",
}
MILLION = {
    "en": " million",
    "de": " Millionen",
    "es": " millones",
    "fr": " millions",
    "zh": "百万",
    "fa": " میلیون",
}
ENGINES = {language: RbnfEngine.for_language(language) for language in LANGUAGES}
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
amounts = st.builds(
    lambda whole, places: Decimal(whole).scaleb(-places), st.integers(0, 10**13), st.integers(0, 3)
)


def written(value, language):
    text = format_decimal(value, locale=language)
    return (
        text.translate(str.maketrans("0123456789.,", "۰۱۲۳۴۵۶۷۸۹٫٬")) if language == "fa" else text
    )


def read(text, language):
    return [
        (text[number.start : number.end], number.value) for number in find_numbers(text, language)
    ]


@pytest.mark.parametrize("language", LANGUAGES)
@seeded
@given(amounts, st.booleans())
def test_digits_are_read_back_exactly(language, value, in_millions):
    text = written(value, language) + MILLION[language] * in_millions
    assert read(FRAMES[language].format(text), language) == [
        (text, value * 10 ** (6 * in_millions))
    ]


@pytest.mark.parametrize("language", LANGUAGES)
@seeded
@given(st.integers(2, 120) | st.integers(2, 10**4) | st.integers(2, 10**8))
def test_words_are_read_back_exactly(language, value):
    text = ENGINES[language].format_number(value).text
    assert [found for _, found in read(FRAMES[language].format(text), language)] == [value], text


@pytest.mark.parametrize(
    "language", [*LANGUAGES, "id", "ja", "ko", "th", "hi", "sw", "pt-BR", "unknown", None]
)
@seeded
@given(
    st.lists(
        st.sampled_from(
            [
                *"0179.,-− ٫٬۴\u202f’两零十万亿点第İß",
                "mil",
                "million",
                "one",
                "و",
                "هزار",
                "ein",
                *"千百만천",
            ]
        )
    )
)
def test_any_text_gives_numbers_in_order_and_apart(language, pieces):
    text = "".join(pieces)
    edges = [edge for number in find_numbers(text, language) for edge in (number.start, number.end)]
    assert edges == sorted(edges) and all(0 <= edge <= len(text) for edge in edges)


@pytest.mark.parametrize(
    ("language", "text", "values"),
    [
        ("en", "won 17-3 on a 25-yard kick, .5 better than -4", "17 3 25 0.5 -4"),
        ("en", "91,56% of 47.3 million three-room flats in the third year", "91.56 47300000 3"),
        (
            "de",
            "15.633, 60.9 und 47,3 Millionen am 12.03.2010; ein Hund, 2 Mrd. Euro",
            "15633 60.9 47300000 12 3 2010 2000000000",
        ),
        (
            "zh",
            "4730万，二十一，1亿2000万，一起，5千米，第三节，三四天，百分之二十",
            "47300000 21 120000000 5 20",
        ),
        ("fa", "۴۷٫۳ و بیست و يك، یک روز، ۵ میلیون و ۳۰۰ هزار، دو و سه", "47.3 21 5300000 2 3"),
        ("fr", "1 234,5 km et un chat, quatre-vingt-dix", "1234.5 90"),
        ("es", "2 mil millones y una casa", "2000000000"),
        ("id", "1.500 dan dua puluh satu dan 3,5 juta", "1500 21 3500000"),
        ("es", "70 000 euros, 1 234 567,5 y 2 millones 300 mil", "70000 1234567.5 2300000"),
        ("hi", "1 500 000 लोग, 3 200", "1500000 3 200"),
        ("de-US", "70 000 und 1.500", "70000 1500"),
        ("de-CH", "1'500.5 und 70’000", "1500.5 70000"),
        ("pt_BR", "70 000 e 1.500,25", "70000 1500.25"),
        ("hi", "250,000, 2,50,000, 1,250,000.5, २,५०,०००", "250000 250000 1250000.5 250000"),
        ("hin_Deva", "3 करोड़ लोग, 2 लाख 50 हजार", "30000000 250000"),
        ("ur", "2,50,000", "250000"),
        ("bn", "250,000", "250000"),
        (
            "ja",
            "7万円と1億2千5百万人、3万5000、１，２００円、3京都",
            "70000 125000000 35000 1200 3",
        ),
        ("ja-JP", "八万五千人、千二百、百二十三、千葉", "85000 1200 123"),
        ("ko", "7만명, 1억 2천만원, 2천500만, 3백만, 제5조", "70000 120000000 25000000 3000000 5"),
        ("th", "มี7หมื่นคน 2 ล้าน 5 แสนบาท ๓ พันล้านบาท 5 พันธุ์", "70000 2500000 3000000000 5"),
        ("my", "၅ သောင်းကျော်", "50000"),
        ("km", "៥ម៉ឺននាក់", "50000"),
        ("zh-TW", "3百萬人，兩萬", "3000000 20000"),
        ("he", "3 מיליון", "3000000"),
        ("sw", "watu milioni 2.5", "2500000"),
    ],
)
def test_numbers_in_running_text(language, text, values):
    assert [plain(number.value) for number in find_numbers(text, language)] == values.split()


@pytest.mark.parametrize(
    ("language", "question", "unit"),
    [
        ("en", "How many more millions of people?", 10**6),
        ("en", "How many dollars (in billions)?", 10**9),
        ("en", "How many had over 5 million, two million or a million people?", 1),
        ("de", "Wie viele Millionen Menschen mehr?", 10**6),
        ("zh", "多多少百万人？", 10**6),
        ("zh", "多少万人？", 10**4),
        ("zh", "伊万走了多少千米，超过500万？", 1),
        ("ja", "何万人ですか？", 10**4),
        ("ko", "5만명보다 몇 억 원 더?", 10**8),
        ("th", "กี่ล้านคน", 10**6),
        ("fa", "چند میلیون نفر؟", 10**6),
        ("fa", "چند کشور بیش از ۵ میلیون نفر دارند؟", 1),
    ],
)
def test_the_unit_that_a_question_asks_for(language, question, unit):
    assert asked_unit(question, language) == unit


@pytest.mark.parametrize(
    ("language", "text"),
    [("en", "47.3 million"), ("zh", "4730万"), ("de", "47.300.000"), ("en", "47.3")],
)
def test_how_many_million(language, text):
    assert [number.in_unit(10**6) for number in find_numbers(text, language)] == [Decimal("47.3")]
