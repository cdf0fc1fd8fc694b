import json
import re

import pytest
from stdnum import iban, luhn
from stdnum.us import ssn

import stemloop as sl
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.pii.redact import redact

KEY = "sk-proj-" + "a1B2" * 8


def views(text, question=""):
    messages = [{"role": "assistant", "content": question}, {"role": "user", "content": text}]
    return [chat.messages[1]["content"] for chat in redact(Chat("", messages))[:2]]


def redacted(text, question=""):
    return views(text, question)[0]


def masked(text, question=""):
    return views(text, question)[1]


@pytest.mark.parametrize(
    ("before", "value", "kind"),
    [
        ("Mail:\n", "Ann.O'Neil+x@mail.example.co.uk", "EMAIL"),
        ("\u201c", "josé@correo.es", "EMAIL"),
        ("我的邮箱是", "zhang@example.com", "EMAIL"),
        ("https://shop.test/find?email=", "ann%40example.com", "EMAIL"),
        ("It is ", "ann@shop.gift", "EMAIL"),
        ("It is ", "415\u2011555\u20110132", "PHONE"),
        ("It is ", "+1\xa0415\xa0555\xa00132", "PHONE"),
        ("It is ", "(11) 91234-5678", "PHONE"),
        ("It is ", "090-1234-5678", "PHONE"),
        ("Ann,42,", "415-555-0132", "PHONE"),
        ("Ask about my order at ", "415-555-0132", "PHONE"),
        ("Please call ", "4155550132", "PHONE"),
        ("Call me back on ", "4155550132", "PHONE"),
        ("Phone #", "4155550132", "PHONE"),
        ("Teléfono: ", "612345678", "PHONE"),
        ("电话", "13812345678", "PHONE"),
        ("Charge the total on ", "4111 1111 1111 1111", "CARD"),
        ("Card #", "4111111111111111", "CARD"),
        ("Use ", "4111.1111.1111.1111", "CARD"),
        ("Use ", "3782 8224 6310 005", "CARD"),
        ("**API key:** `", "0f3a" * 8, "KEY"),
        ("GITHUB_TOKEN=", "0f3a" * 8, "KEY"),
        ("https://maps.test/v1?key=", "0f3a" * 8, "KEY"),
        ("Authorization: Basic ", "dXNlcjpwYXNz", "KEY"),
        ("Use ", "xai-" + "a1B2" * 10, "KEY"),
        ("It is ", "(415) 555-0132", "PHONE"),
        ("It is ", "415.555.0132", "PHONE"),
        ("It is ", "1-415-555-0199", "PHONE"),
        ("Unter ", "030/12345678", "PHONE"),
        ("Unter ", "0176-98765432", "PHONE"),
        ("Unter ", "0171 / 234 56 78", "PHONE"),
        ("Unter ", "+49 171/2345678", "PHONE"),
        ("Unter ", "0049 171 2345670", "PHONE"),
        ("It is ", "07700900987", "PHONE"),
        ("whatsapp me ", "4155550132", "PHONE"),
        ("cvv ", "737", "KEY"),
        ("Passwort: ", "Geheim123x", "KEY"),
        ("Mein Kennwort ist ", "Geheim123x", "KEY"),
        ("It is ", "+44 20 7946 0958", "PHONE"),
        ("It is ", "+1 (415) 555-0132", "PHONE"),
        ("It is ", "+14155550132", "PHONE"),
        ("It is ", "020 7946 0958", "PHONE"),
        ("My phone number is ", "4155550132", "PHONE"),
        ("Call me at ", "555-0132", "PHONE"),
        ("Use ", "4111 1111 1111 1111", "CARD"),
        ("Use ", "5500-0000-0000-0004", "CARD"),
        ("Use ", "3782 822463 10005", "CARD"),
        ("I paid with ", "4242424242424242", "CARD"),
        ("Use ", KEY, "KEY"),
        ("Use ", "ghp_" + "x9" * 18, "KEY"),
        ("Use ", "AKIA" + "AB12" * 4, "KEY"),
        ("Authorization: Bearer ", "abc123" * 5, "KEY"),
        ("API_KEY=", "0f3a" * 8, "KEY"),
        ("transaction: ", "4111111111111111", "CARD"),
        ("For this order: ", "4242424242424242", "CARD"),
        ("Order id: ", "4111 1111 1111 1111", "CARD"),
        ("Pay to ", "DE89 3704 0044 0532 0130 00", "IBAN"),
        ("Refund order 7 to ", "GB82WEST12345698765432", "IBAN"),
        ("iban:", "fr14 2004 1010 0505 0001 3m02 606", "IBAN"),
        ("It is ", "536-22-8741", "SSN"),
        ("My social security number is ", "036228741", "SSN"),
        ("STRIPE_KEY=", "abcdefghij", "KEY"),
        ("export DB_PASSWORD=", "sunshine", "KEY"),
        ("My password is ", "Tr0ub4dor&3", "KEY"),
        ("My PIN is ", "4821", "KEY"),
        ("Ann Lee\nPIN: ", "4821", "KEY"),
        ("https://bank.test/in?pin=", "4821", "KEY"),
        ("Cvv:\n", "737", "KEY"),
        ("SECURITY CODE ", "737", "KEY"),
        ("Server=db;User Id=sa;Password=", "My$ecret1", "KEY"),
        ("AccountName=a;AccountKey=", "b3Blbi9zZXNhbWU+/w==", "KEY"),
        ("jdbc:mysql://db/shop?user=app&password=", "letmein", "KEY"),
        ("curl -u ann:", "hunter22", "KEY"),
    ],
)
def test_private_values_go(before, value, kind):
    clean, labelled = views(f"{before}{value}. Bye")
    assert labelled == masked(clean) == f"{before}[{kind}_1]. Bye" and value not in clean
    clean, labelled = map(json.loads, views(json.dumps({"note": f"{before}{value}\n"})))
    assert labelled == {"note": f"{before}[{kind}_1]\n"} and value not in clean["note"]

    stand_in = clean["note"].removeprefix(before).strip()
    if kind in ("PHONE", "CARD", "SSN", "IBAN"):
        assert re.sub(r"\d", "0", stand_in).count("0") == sum(map(str.isdigit, value))
        assert re.sub(r"\w", "0", stand_in) == re.sub(r"\w", "0", value)
    assert kind != "KEY" or len(stand_in) == len(value)
    assert kind != "CARD" or luhn.is_valid(re.sub(r"\D", "", stand_in))
    assert kind != "IBAN" or iban.is_valid(stand_in)
    assert kind != "SSN" or ssn.is_valid(stand_in)


@pytest.mark.parametrize("password", ["sunshine", 'a "b" \\ wörd', "abc", 48151623, "secret"])
def test_a_password_in_json_goes_however_deeply_it_is_quoted(password):
    text = json.dumps({"login": "ann", "password": password})
    for depth in range(3):
        clean = redacted(text)
        for _ in range(depth + 1):
            clean = json.loads(clean)
        assert clean.keys() == {"login", "password"} and clean["password"] != password
        assert type(clean["password"]) is type(password)
        text = json.dumps(text, ensure_ascii=False)


@pytest.mark.parametrize(
    ("question", "answer", "wanted"),
    [
        ("What is your phone number?", "4155550132", "[PHONE_1]"),
        ("What's the best number to reach you?", "Sure, 415 5550132!", "Sure, [PHONE_1]!"),
        ("Your order and phone number?", "Order 12345678, 555-0132", "Order 12345678, [PHONE_1]"),
        ("Wie lautet Ihre Telefonnummer?", "015112345678", "[PHONE_1]"),
        ("What is your SSN?", "536228741", "[SSN_1]"),
        ("Please enter your password.", "hunter2", "[KEY_1]"),
        ("What is the order number of your phone case?", "4155550132", "4155550132"),
        ("How much was it?", "1250000", "1250000"),
    ],
)
def test_a_bare_answer_is_known_by_its_question(question, answer, wanted):
    assert masked(answer, question) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "Order ORD-2024-001234, #W7366745 and 112-1234567-1234567 cost $1,234,567.89",
        "order 4111111111111111, order number 415-555-0132, order_id: 4242424242424242",
        "4111 1111 1111 1112 fails the checksum, and 0.4111111111111111 is a score",
        '{"Smartphone": "1801728040", "text": "1234567890", "at": 1767225600000}',
        "2026-07-15 10:30:00, 192.168.100.1234, 550e8400-e29b-41d4-a716-446655440000",
        "task-management-for-everyone uses logo@2x.png and left-pad@1.3.0",
        "Shipping 2024 is a spin 1234, MAPPIN 4821",
        "The password is required_for_every_login",
        "Your order ID is **415-555-0132**, transaction `4111111111111111`, #4242424242424242",
        '{"item_ids": ["4111111111111111", "6011000990139424"], "id": "call_1234567890"}',
        "A balance of +1250000.00, a change of +12345678, at +37.7749295",
        "git@github.com:org/repo.git has pkg@1.0.0-beta.rc and sk-learn-tutorial-part-2-final",
        "next_page_token=0f3a0f3a0f3a0f3a0f3a at http://user:${PASSWORD}@localhost:8000",
        "order: 1234567890123456, transaction: 4111111111111112, total: 1234567.89",
        "ticket 536-22-8741, order DE88 3704 1044 5321 1301 11, order 0176-98765432",
        "Free slots: 0900 0930 1000 1030, or 0915 0945 1015; buses at 0907 0922 0937 0952",
        "Rechnungsnr. 0815/471100, at https://shop.test/items/012/3456789",
        "react-hooks/src/useSomethingSpecial1 and /webhooks/guide/Getting-Started-Guide",
        "Call me at 0900-1200 on 01/02/2027, about 002-1234567-1234567 and 0012345678905",
        '{"contact": 10045678, "contact_id": 4155550132, "hash": "ad1234567890abcdef123456"}',
        "Call 112, 116 123, +49 116 117, 0800 689 5652, +49 800 1110111 or 1-800-222-1222",
        'self.password = password; connect(password=db_password, api_key=os.environ["API_KEY"])',
        '{"password": {"type": "string"}, "errors": {"password": "This field is required"}}',
        "MAX_TOTAL_TOKENS=2048; Client(password=self._password, client_credential=credential)",
        'SORT_KEY=created_at, sorted(x, key=len), {"secret": "apple", "max_tokens": 4096}',
    ],
)
def test_ids_amounts_and_dates_stay(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    "wanted",
    [
        '{"contact_no": "A", "emergencyContact": "B", "order": "1234567890"}',
        '{"msisdn": "A", "phone_2": "B", "amount": 1234567890}',
        '{"phones": ["A", "1B"], "ids": ["1234567890", "2345678901"]}',
        "Call me on A or B, order 1234567890",
        'Hi, add these: name,phone,order\nAnn,A,1234567890\n"Lee, Bo",B,2345678901\nThanks',
        "| Mobile | Total |\n|---|---|\n| A | 1234567890 |\n| B | 2345678901 |",
    ],
)
def test_a_field_a_list_or_a_column_marks_its_numbers(wanted):
    text = re.sub(r"\bA\b", "4155550132", re.sub(r"B\b", "2125550147", wanted))
    wanted = re.sub(r"\bA\b", "[PHONE_1]", re.sub(r"1?B\b", "[PHONE_2]", wanted))
    assert masked(text) == wanted
    assert json.loads(masked(json.dumps({"text": text}))) == {"text": wanted}


@pytest.mark.parametrize("typo", ["DE89 3704 0044 0532 0130 01", "DE89 3704 0044 0532 0130 0"])
def test_a_mistyped_iban_goes_and_is_still_wrong(typo):
    clean, labelled = views(f"My IBAN is {typo} for 50 euros")
    assert labelled == "My IBAN is [IBAN_1] for 50 euros"
    assert not iban.is_valid(clean[11:-13], check_country=False) and typo[5:] not in clean


def test_parts_of_a_value_follow_its_stand_in():
    text = "tom.hale@gmial.com tom.hale@gmail.com tom.hale sales@acme.com sales"
    typo, address, name, _, word = redacted(text).split()
    assert typo.split("@")[0] == address.split("@")[0] == name != "tom.hale" and word == "sales"
    for n in range(30):  # an account number that started with 0 would break the JSON
        record = {"iban": "GB29NWBK60161331926819", "account": 31926819, "order": 31926800 + n * 50}
        clean = json.loads(redacted(json.dumps(record)))
        assert clean["iban"][-8:] == str(clean["account"]) != "31926819"
        assert clean["order"] == record["order"]


def test_what_follows_a_value_does_not_hide_it():
    text = "4111111111111111,12/27,415-555-0132x12, postgres://admin:S3c!ret@db.example.com/shop"
    wanted = "[CARD_1],12/27,[PHONE_1]x12, postgres://admin:[KEY_1]@db.example.com/shop"
    assert masked(text) == wanted


def test_a_common_word_goes_only_where_it_is_the_password():
    text = "The user keeps it secret: redis://a:secret@db and amqp://b:user@mq"
    assert masked(text) == "The user keeps it secret: redis://a:[KEY_1]@db and amqp://b:[KEY_2]@mq"


def test_a_value_keeps_its_stand_in_however_it_is_spelt():
    first, other, capitals = redacted("ann@x.org bob@x.org ANN@X.ORG").split()
    assert first == capitals.lower() != other and first.split("@")[1] == other.split("@")[1]
    text = "+1 415 555 0132,4155550132,94155550132777,+33 6 12 34 56 78,06 12 34 56 78"
    long, short, longer, abroad, home = redacted(text).replace(" ", "").split(",")
    assert long == f"+1{short}" != "+14155550132" and longer == "94155550132777"
    assert abroad == f"+33{home[1:]}" != "+33612345678"
    card, ending = redacted("4012888888881881, the card ending in 1881, for $1881").split(",")[:2]
    assert ending == f" the card ending in {card[-4:]}" and "1881" not in ending


@pytest.mark.parametrize(
    "values",
    [
        ("ann.lee@acme.com", "roberta.fitzgerald@initech.com"),
        ("(415) 555-0132", "(478) 203-9981"),
        ("4111 1111 1111 1111 ending in 1111", "4137 8947 1175 5904 ending in 5904"),
        ("DE89370400440532013000", "DE75512108001245126199"),
        ("536-22-8741", "219-45-1003"),
        ("password: Summer24", "password: 7wint3rX"),
    ],
)
def test_a_stand_in_says_nothing_about_its_original(values, tmp_path, make):
    """Right and wrong guesses give the same files, ids and hashes included."""
    written = []
    for value in values:
        rows = [make.chat(f"{make.prose(n)} {value}", "Noted.", cluster=value) for n in range(2)]
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sl.ingest(tmp_path / "log.jsonl", out=tmp_path / "traces.jsonl")
        written.append(sl.curate(tmp_path / "traces.jsonl", out=tmp_path / "out")["sha256"])
        (tmp_path / "traces.jsonl").unlink()
    assert written[0] == written[1]


def test_stand_ins_vary_but_repeat_and_leave_the_usual_prompt_shared(curated, make):
    system = {"role": "system", "content": "For example, jo@gmail.com."}
    rows = [make.chat(system, f"{make.prose(n)} ann.lee@acme.com", "Ok.") for n in range(40)]
    got = curated(rows)
    mails = {row["messages"][1]["content"].split()[-1] for row in got.kept}
    assert len(mails) == 40 and all(re.fullmatch(r"[a-z]+\.[a-z]+@[a-z-]+\.com", m) for m in mails)
    assert len({row["messages"][0]["content"] for row in got.kept}) == 1
    assert "jo@gmail.com" not in got.text and curated(rows).text == got.text
    more = curated([*rows, make.chat("And mine is al@mail.test", "Ok.")])
    assert all(row in more.kept for row in got.kept)


def test_rows_that_differ_only_in_private_values_are_duplicates(curated, make):
    rows = [make.chat(f"Write to {mail}", "Done.") for mail in ("a.b@x.org", "carl7@mail.test")]
    assert curated(rows).report["reasons"] == {"duplicate": 1}


def test_exclude_works_with_real_values_stand_ins_and_placeholders(curated, make, tmp_path):
    rows = [
        make.chat("Find ann.lee@acme.com", "Found.", id="mail"),
        make.chat("Try 4155550132", make.call({"phone": "4155550132"}), id="bare"),
        make.chat(make.prose(0), "Ok.", id="other"),
    ]
    tasks = [{"messages": t["messages"]} for t in curated(rows[:2]).tasks]
    for excluded in (
        tasks,
        [{"prompt": "Find bo@mail.test"}, {"prompt": "Try 4155550132"}],
        [{"prompt": "Find [EMAIL_1]"}, {"prompt": "Try [PHONE_1]"}],
    ):
        (file := tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, excluded)))
        assert curated(rows, exclude=[file]).why == {"mail": "near_eval", "bare": "near_eval"}


def test_the_companys_contacts_stay_and_a_regular_customers_go(curated, make):
    record = [make.call({}), make.result('{"email": "ann@mail.test", "phone": "212-555-0147"}')]
    system = {"role": "system", "content": "Our hotline is (800) 555-0199."}
    rows = []
    for n in range(6):
        ask = make.prose(n)
        rows += [
            make.chat(ask, "Please write to shop@acme.com."),
            make.chat(system, ask, "You can reach us at 800-555-0199."),
            make.chat(ask, *record, "I sent it to ann@mail.test, and will call 212-555-0147."),
            make.chat(f"{ask} bo@mail.test", "Contact bo@mail.test, you say?"),
            make.chat(ask, "Your address is cy@mail.test."),
            make.chat(ask, "Call Di on 646-555-0111.", meta={"session": "one"}),
        ]
    rows.append(make.chat("I wrote to SHOP@acme.com", "Try ed@acme.com."))
    got = curated(rows)
    assert got.report["public"] == ["800-555-0199", "shop@acme.com"]
    assert all(text in got.text for text in ("shop@acme.com", "SHOP@acme.com", "(800) 555-0199"))
    assert not re.search(r"\b(ann|bo|cy|ed)@|555-0147|555-0111", got.text)
    chosen = curated(rows, public=["ed@acme.com"]).text
    assert "ed@acme.com" in chosen and "shop@acme.com" not in chosen
    with pytest.raises(sl.InputError, match="'Acme' is not an e-mail address"):
        curated(rows, public=["Acme"])


def test_a_shared_system_prompts_contacts_stay_and_a_users_go(curated, make):
    ours = ["+49 30 5550 9999", "rezepte@clinic.de", "DE02 5001 0517 0137 0750 30"]
    shared = "You are Anna\nNight line: {}. Prescriptions: {}. Clinic IBAN: {}.".format(*ours)
    rows = []
    for n in range(12):
        regular = f"(415) 555-01{max(n, 7):02}"  # eight of the rows are one person's
        own = f"{shared} It is day {n}. Calling from: {regular}. The user's e-mail is bo@acme.com"
        rows.append(make.chat({"role": "system", "content": own}, make.prose(n), "Ok."))
    grown = [{"role": "system", "content": "Reply to di@acme.com"}]
    for n in range(6):  # one conversation, logged after each turn
        grown += [make.prose(n), "Ok."]
        rows.append(make.chat(*grown))
    got = curated(rows)
    assert got.report["public"] == sorted(ours) and got.text.count(shared[-80:]) >= 12
    assert not re.search(r"555-01|\b(bo|di)@acme", got.text)


@pytest.mark.parametrize(
    "reply",
    [
        "First is Mrs Vogel, helga.vogel41@t-online.de, +49 171 9988776.",
        "Please contact Mrs. Vogel on +49 171 9988776.",
        "Call Helga on +49 171 9988776.",
        "Next: Oluwaseun Adeyemi (+49 171 9988776).",
        "Try +49 171 9988776 or hv41@t-online.de.",
    ],
)
def test_a_persons_contacts_go_however_often_they_are_given(curated, make, reply, caplog):
    ours = "Dear Mrs Lee, call us on +49 30 5550 1234."
    got = curated([make.chat(make.prose(n), f"{reply} {ours}") for n in range(8)])
    assert got.report["public"] == ["+49 30 5550 1234"]
    told = [one for one in got.report["recurring"] if one["kind"] == "phone"]
    assert [(one["rows"], one["where"][-6:]) for one in told] == [(8, "line 5")]
    assert "one phone recurs in 8 rows" in caplog.text
    assert not re.search("9988776|41@t-online", got.text + str(got.report) + caplog.text)


def test_every_part_of_every_file_is_reached(curated, make):
    mail = "ann@mail.test"
    turns = [f"I am {mail}", make.call({"order": mail}), make.result(json.dumps({mail: [mail]}))]
    meta = {"user": mail, "info": {"answer": mail}}
    ids = [{"prompt": [1], "tokens": [2], "logprobs": [0], "finish": "stop", "version": 0}]
    system = {"role": "system", "content": f"Key: {KEY}"}
    fields = {"meta": meta, "note": mail, "cluster": mail, "turns": ids, "tools": make.tools}
    rows = [
        make.chat(system, *turns, f"Sent to {mail}.", feedback=1, **fields),
        make.chat("Again", make.call({"order": [mail]}), tools=make.tools),
        f'{{"messages": "{mail}',
        {"messages": [{"role": mail}]},
    ]
    got = curated(rows)
    assert mail not in got.text and KEY not in got.text
    (row,), task = got.kept, next(task for task in got.tasks if "answer" in task)
    new = row["messages"][1]["content"].removeprefix("I am ")
    assert json.loads(row["messages"][3]["content"]) == {new: [new]}
    assert task["expected_calls"][0]["arguments"]["order"] == task["answer"] == new
    assert row["turns"] == [] and got.report["redactions"] == {"email": 4, "key": 1}
    assert mail in curated(rows, redact=False).text


def test_json_and_schemas_survive(curated, make):
    def row(id, schema, value):
        tools = [{"name": "refund", "parameters": {"properties": {"phone": schema}}}]
        return make.chat(f"{id}: {value}", make.call({"phone": value}), id=id, tools=tools)

    rows = [
        row("integer", {"type": "integer"}, 4155550132),
        row("pattern", {"pattern": r"^\d{3}-\d{3}-\d{4}$"}, "415-555-0132"),
        row("enum", {"enum": ["415-555-0132"]}, "415-555-0132"),
        row("never", {"pattern": "^415"}, "415-555-0132"),
        make.chat(
            "result", make.call({}), make.result('{"card": 4111111111111111}'), "Ok.", id="r"
        ),
    ]
    got = curated(rows)
    kept = {row["id"]: row["messages"] for row in got.kept}
    assert got.why == {"never": "redaction"} and not re.search("555-?0132", got.text)
    number = re.fullmatch(r"integer: (\d{10})", kept["integer"][0]["content"])[1]
    assert kept["integer"][1]["tool_calls"][0]["function"]["arguments"] == f'{{"phone": {number}}}'
    assert re.fullmatch(r"pattern: \d{3}-\d{3}-\d{4}", kept["pattern"][0]["content"])
    card = json.loads(kept["r"][2]["content"])["card"]
    assert card != 4111111111111111 and isinstance(card, int) and luhn.is_valid(card)


def test_a_row_past_the_limit_leaves_no_text(curated, make):
    dump = " ".join(f"user{i}@mail.test" for i in range(2001))
    got = curated([make.chat(dump, "Ok."), make.chat("Why?", "So.")])
    assert got.report["reasons"] == {"redaction": 1} and "mail.test" not in got.text


def test_a_huge_row_is_dropped_before_it_is_examined(curated, make):
    got = curated([make.chat("word " * 2**21, "Ok."), make.chat("Why?", "So.")])
    assert got.report["reasons"] == {"too_large": 1} and len(got.text) < 2000
    assert "8 MB" in got.dropped[0]["detail"] and got.dropped[0]["where"].endswith("line 1")


def test_a_failed_episode_is_not_imitated(curated, make, tmp_path):
    rows = [make.chat("Why?", "So.", status="failed", trace_format=1), make.chat("How?", "Thus.")]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sl.ingest(tmp_path / "log.jsonl", out=tmp_path / "ingested.jsonl")
    assert curated(tmp_path / "ingested.jsonl").report["reasons"] == {"error": 1}
