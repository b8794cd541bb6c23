"""Writes the synthetic topic sample beside this file. Its words and phrases are model-written.

A sentence mentions one thing, and its label is that thing's topic. No thing is in two splits.
"""

from pathlib import Path

TOPICS = ["animals", "food", "health", "sport", "weather"]
TRAINING_THINGS = 6
# For each language: the phrases, and then ten things of each topic.
WORDS = {
    "en": (
        "We talked about {}.|She wrote a book about {}.|The children asked about {}."
        "|Today's news is about {}.",
        "dogs|lions|birds|cows|elephants|snakes|cats|goats|monkeys|horses",
        "bread|rice|meat|soup|fruit|sugar|cheese|beans|vegetables|cake",
        "fever|medicine|hospitals|doctors|coughs|surgery|vaccines|nurses|pain|diabetes",
        "football|swimming|boxing|the match|the referee|tennis|basketball|the coach|the stadium"
        "|wrestling",
        "rain|wind|snow|clouds|the storm|the heat|fog|thunder|the drought|the cold",
    ),
    "es": (
        "Hablamos sobre {}.|Ella escribió un libro sobre {}.|Los niños preguntaron sobre {}."
        "|Las noticias de hoy son sobre {}.",
        "perros|leones|pájaros|vacas|elefantes|serpientes|gatos|cabras|monos|caballos",
        "el pan|el arroz|la carne|la sopa|la fruta|el azúcar|el queso|los frijoles|las verduras"
        "|el pastel",
        "la fiebre|la medicina|hospitales|médicos|la tos|la cirugía|vacunas|enfermeras|el dolor"
        "|la diabetes",
        "fútbol|natación|boxeo|el partido|el árbitro|tenis|baloncesto|el entrenador|el estadio"
        "|la lucha libre",
        "la lluvia|el viento|la nieve|las nubes|la tormenta|el calor|la niebla|el trueno|la sequía"
        "|el frío",
    ),
    "de": (
        "Wir sprachen über {}.|Sie schrieb ein Buch über {}.|Die Kinder lasen etwas über {}."
        "|Die Nachrichten berichten heute über {}.",
        "Hunde|Löwen|Vögel|Kühe|Elefanten|Schlangen|Katzen|Ziegen|Affen|Pferde",
        "Brot|Reis|Fleisch|Suppe|Obst|Zucker|Käse|Bohnen|Gemüse|Kuchen",
        "Fieber|Medikamente|Krankenhäuser|Ärzte|Husten|Operationen|Impfstoffe|Pflegekräfte"
        "|Schmerzen|Diabetes",
        "Fußball|Schwimmen|Boxen|das Spiel|den Schiedsrichter|Tennis|Basketball|den Trainer"
        "|das Stadion|Ringen",
        "Regen|Wind|Schnee|Wolken|den Sturm|die Hitze|Nebel|Donner|die Dürre|die Kälte",
    ),
    "fa": (
        "ما درباره {} حرف زدیم.|او کتابی درباره {} نوشت.|بچه‌ها درباره {} پرسیدند."
        "|اخبار امروز درباره {} است.",
        "سگ‌ها|شیرها|پرندگان|گاوها|فیل‌ها|مارها|گربه‌ها|بزها|میمون‌ها|اسب‌ها",
        "نان|برنج|گوشت|سوپ|میوه|شکر|پنیر|لوبیا|سبزیجات|کیک",
        "تب|دارو|بیمارستان‌ها|پزشکان|سرفه|جراحی|واکسن|پرستاران|درد|دیابت",
        "فوتبال|شنا|بوکس|مسابقه|داور|تنیس|بسکتبال|مربی|ورزشگاه|کشتی",
        "باران|باد|برف|ابرها|طوفان|گرما|مه|رعد|خشکسالی|سرما",
    ),
    "sw": (
        "Tulizungumza kuhusu {}.|Aliandika kitabu kuhusu {}.|Watoto waliuliza kuhusu {}."
        "|Habari za leo ni kuhusu {}.",
        "mbwa|simba|ndege|ng'ombe|tembo|nyoka|paka|mbuzi|nyani|farasi",
        "mkate|wali|nyama|supu|matunda|sukari|jibini|maharagwe|mboga|keki",
        "homa|dawa|hospitali|madaktari|kikohozi|upasuaji|chanjo|wauguzi|maumivu|kisukari",
        "soka|kuogelea|ndondi|mechi|mwamuzi|tenisi|mpira wa kikapu|kocha|uwanja wa michezo|mieleka",
        "mvua|upepo|theluji|mawingu|dhoruba|joto|ukungu|radi|ukame|baridi",
    ),
}


def main():
    splits = {"train": slice(TRAINING_THINGS), "test": slice(TRAINING_THINGS, None)}
    for language, (phrases, *things_by_topic) in WORDS.items():
        for split, part in splits.items():
            rows = [
                f"{phrase.format(thing)}\t{topic}\n"
                for phrase in phrases.split("|")
                for topic, things in zip(TOPICS, things_by_topic, strict=True)
                for thing in things.split("|")[part]
            ]
            path = Path(__file__).with_name(f"{language}.topics-{split}.tsv")
            path.write_text("".join(["text\tlabel\n", *rows]), encoding="utf-8")


if __name__ == "__main__":
    main()
