"""Templates for customers' messages. Each split has different sentences."""

from itertools import product, starmap

# One sentence per request, so that two of them can share a message.
_SENTENCES = {
    "return": {
        "train": [
            "I have gone off the {item}, so please refund it.",
            "The {item} is no longer needed and I would like my money back.",
            "Take the {item} back, I have had second thoughts.",
            "I regret buying the {item} and am after a refund.",
            "Turns out I do not need the {item}, may I post it back?",
            "Refund the {item} please, I had a change of heart.",
        ],
        "dev": [
            "On reflection I don't need the {item}, so a refund would be welcome.",
            "May I have my money back on the {item}, which is now unwanted?",
        ],
        "test": [
            "After second thoughts I am sending the {item} back for a refund.",
            "We do not need the {item} after all, could you return the money?",
            "Is a refund possible on the {item}, as I regret the purchase?",
        ],
    },
    "sealed": {
        "train": [
            "The {item} is still sealed and I would like a refund.",
            "I never opened the {item}, so please take it back.",
            "Money back on the {item} please, it is unopened.",
        ],
        "dev": ["The {item} sits sealed in its box, can you refund it?"],
        "test": [
            "Since the {item} is unopened, I am hoping for my money back.",
            "Could I return the {item}, sealed just as it came?",
        ],
    },
    "misfit": {
        "train": [
            "The {item} is too tight, so refund it please.",
            "I'd like my money back because the {item} is a poor fit.",
            "Take back the {item}, it is far too big.",
        ],
        "dev": ["The {item} came up too short and I am after a refund."],
        "test": [
            "As the {item} is too loose on me, could you return the money?",
            "A refund please, the {item} does not fit at all.",
        ],
    },
    "credit": {
        "train": [
            "I don't need the {item} and would take store credit.",
            "Store credit for the {item} please, I had second thoughts.",
            "Turn the {item} into store credit, it is unwanted.",
        ],
        "dev": ["I regret the {item}, is store credit an option?"],
        "test": [
            "After a change of heart about the {item}, store credit would suit me.",
            "We no longer need the {item}, so put it towards store credit.",
        ],
    },
    "swap": {
        "train": [
            "Please swap the {item} for size {size}.",
            "I need the {item} in size {size}, can we exchange it?",
            "Could I trade the {item} for size {size}?",
            "Size {size} would be better, so exchange the {item}.",
            "Send size {size} in exchange for the {item}.",
        ],
        "dev": ["Any chance of a swap to size {size} on the {item}?"],
        "test": [
            "I should have picked size {size}, so I am hoping to exchange the {item}.",
            "Would you take the {item} as a swap for size {size}?",
            "The {item} needs exchanging for size {size}.",
        ],
    },
    "cancel": {
        "train": [
            "Cancel the {item}, please.",
            "I picked the {item} by mistake and want it cancelled.",
            "Is there still time to cancel the {item}?",
            "Please call off the {item}.",
            "I have decided to cancel the {item}.",
        ],
        "dev": ["Kindly mark the {item} as cancelled."],
        "test": [
            "Would you cancel the {item} for me?",
            "The {item} was a slip of the finger, so cancel it.",
            "I am writing to have the {item} cancelled.",
        ],
    },
    "broken": {
        "train": [
            "The {item} came broken and I expect a refund.",
            "Money back on the {item} please, it is faulty.",
            "I found a defect in the {item}, so refund it.",
        ],
        "dev": ["The {item} was damaged in the box, may I have a refund?"],
        "test": [
            "Since the {item} proved faulty, I would like the money returned.",
            "Could you refund the {item}, which reached me damaged?",
        ],
    },
    "replace": {
        "train": [
            "The {item} is broken, please send a new one.",
            "Replace the {item}, it came damaged.",
            "I need a replacement because the {item} is faulty.",
            "The {item} has a defect, can you send another?",
        ],
        "dev": ["A new one please, the {item} is defective."],
        "test": [
            "Would you replace the {item}, as it was broken on arrival?",
            "The {item} proved defective and I am hoping for another.",
        ],
    },
    "missing": {
        "train": [
            "The {item} never came, please send another.",
            "I think the {item} got lost, so replace it.",
            "The {item} has not arrived and I need a replacement.",
        ],
        "dev": ["The {item} seems to be missing, can you send a new one?"],
        "test": [
            "Weeks of waiting and the {item} never showed up, so I would like a replacement.",
            "Could you ship a new one, as the {item} looks lost?",
        ],
    },
}
ORDERS = {
    "train": ["Order {}.", "This is about order {}.", "My order is {}.", "It was on order {}."],
    "dev": ["See order {}.", "The order in question is {}."],
    "test": [
        "You will find it under order {}.",
        "My receipt says order {}.",
        "Regarding order {}.",
    ],
}
GREETINGS = {
    "train": ["", "Hello.", "Hi, {} writing.", "Good morning.", "It's {}."],
    "dev": ["", "Hey, {} again."],
    "test": ["", "Good afternoon.", "Greetings from {}."],
}
# For a customer who does not say which item.
VAGUE = {
    "train": ["item", "product", "parcel", "piece", "unit", "gift", "merchandise"],
    "dev": ["article"],
    "test": ["purchase", "thing I got"],
}

# A small model would memorise a few sentences, so the training split also has every combination of
# these clauses. None comes from another split. @ stands for the item.
_REMORSE = [
    *("I have gone off @", "@ is no longer needed", "I have had second thoughts on @"),
    *("I regret buying @", "I do not need @", "@ is unwanted", "I had a change of heart on @"),
]
_DEFECT = [
    *("@ came broken", "@ is faulty", "I found a defect in @"),
    *("@ is broken", "@ came damaged", "@ has a defect"),
]
_REFUND = [
    *("please refund @", "I would like my money back", "take @ back"),
    *("I am after a refund", "may I post @ back?", "I expect a refund"),
]
_REPLACE = ["please send a new one", "replace @", "I need a replacement", "can you send another?"]
_CLAUSES = {
    "return": (_REMORSE, _REFUND),
    "sealed": (["@ is still sealed", "I never opened @", "@ is unopened"], _REFUND),
    "misfit": (["@ is too tight", "@ is a poor fit", "@ is far too big"], _REFUND),
    "credit": (_REMORSE, ["I would take store credit", "turn @ into store credit"]),
    "swap": (
        ["I need @ in size {size}", "size {size} would be better for @"],
        ["can we exchange @?", "please swap @", "could I trade @?"],
    ),
    "cancel": (
        ["I picked @ by mistake", *_REMORSE[:2]],
        ["please cancel @", "I want @ cancelled", "is there still time to cancel @?"],
    ),
    "broken": (_DEFECT, _REFUND),
    "replace": (_DEFECT, _REPLACE),
    "missing": (["@ never came", "I think @ got lost", "@ has not arrived"], _REPLACE),
}
_FORMS = ("{cause}, so {wish}", "{cause} and {wish}", "{wish}, {cause}", "{wish} because {cause}")


def _join_clauses(form: str, cause: str, wish: str) -> str:
    text = form.format(cause=cause, wish=wish.rstrip("?")) + ("?" if "?" in wish else ".")
    text = text.replace("@", "the {item}", 1).replace("@", "it")
    return text[0].upper() + text[1:]


def _train_split(request: str) -> list[str]:
    joined = starmap(_join_clauses, product(_FORMS, *_CLAUSES.get(request, ([], []))))
    return list(dict.fromkeys([*_SENTENCES[request]["train"], *joined]))


REQUESTS = {name: splits | {"train": _train_split(name)} for name, splits in _SENTENCES.items()}
