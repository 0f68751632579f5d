"""What the parity tests train on, and what they ask."""

# Each topic has questions and the passages that answer them.
TOPICS = {
    "billing": [
        ("Why was I charged twice?", "A second charge is a hold by your bank, and lapses within three days."),
        ("Where are my invoices?", "Invoices are under Account, and are mailed on the first of the month."),
    ],
    "delivery": [
        ("When will my parcel arrive?", "Parcels take two working days, or five to the islands."),
        ("Can I change the address?", "The address can be changed until the parcel leaves the warehouse."),
    ],
    "login": [
        ("I forgot my password", "Choose Reset on the sign-in page, and follow the link that we send."),
        ("The code never comes", "Codes go to the telephone number that was confirmed last."),
    ],
    "Rückgabe": [
        ("Wie schicke ich etwas zurück?", "Drucken Sie das Etikett aus und geben Sie das Paket ab."),
        ("Is a return free?", "Returns cost nothing for thirty days after delivery."),
    ],
    "其他": [
        ("你们周末营业吗?", "商店每天上午九点开门。"),
        ("Are you hiring?", "Open positions are listed at the foot of every page."),
    ],
}
QUESTIONS, PASSAGES = map(list, zip(*(pair for pairs in TOPICS.values() for pair in pairs), strict=True))
TOPIC_NUMBERS = [number for number, pairs in enumerate(TOPICS.values()) for _ in pairs]

TEXTS = [
    "Yes",
    "My card was charged, but the ORDER never showed up in my account.",
    "Größe 42 passt nicht; ¿puedo cambiarla? 退货怎么办 🙂 naïve café",
    "  Spaces before,\ta tab within,\nand a line end after.\n",
    " ".join(PASSAGES[:3]),
]
# Longer than any model here takes. No part repeats, so a cut at the wrong place changes the result.
LONG_TEXT = " ".join(f"{number}: {PASSAGES[number * 3 % 10]}" for number in range(45))

QUERY = "How many days do parcels take to Köln? 📦"
DOCUMENTS = [PASSAGES[2], PASSAGES[0], PASSAGES[8], TEXTS[2], "No"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
LONG_PAIRS = [(QUERY, LONG_TEXT), (LONG_TEXT, PASSAGES[2]), (LONG_TEXT, LONG_TEXT[700:])]
