"""Model-written prompts. Lookup's thresholds were chosen on TUNING alone, before MEASURED ran."""

import json


def _copy(text: str) -> str:
    return f"Repeat the following text exactly, word for word.\n\n{text}"


def _edit(change: str, code: str) -> str:
    return f"```python\n{code}\n```\n\n{change} Show the whole updated code."


def _call(tool: str, example: dict[str, object], request: str) -> str:
    call = json.dumps({"name": tool, "arguments": example})
    return (
        f"You can call the tool {tool}. Answer only with a call in JSON, like this one:\n{call}\n\n"
        f"Request: {request}"
    )


TUNING = {
    "copying": (
        _copy(
            "The night ferry leaves the north pier at half past nine. Passengers with bicycles "
            "board first, and should fasten them to the rail on the lower deck. Hot drinks are "
            "sold until midnight, when the lights in the lounge are dimmed."
        ),
        _copy(
            "To reset the router, hold the grey button for ten seconds. Wait until the amber light "
            "stops blinking. Then hold the blue button for three seconds, and wait until the green "
            "light stops blinking."
        ),
        _copy("mkdir build\ncd build\ncmake -DCMAKE_BUILD_TYPE=Release ..\nmake -j4\nmake install"),
    ),
    "editing": (
        _edit(
            "Rename the function to mean_price.",
            "def average(items):\n    total = 0\n    for item in items:\n"
            "        total += item.price * item.quantity\n    return total / len(items)",
        ),
        _edit(
            "Change the timeout to 30.",
            "def fetch(url):\n    response = requests.get(url, timeout=5)\n"
            "    if response.status_code != 200:\n        raise IOError(response.reason)\n"
            "    return response.json()",
        ),
        "Correct the spelling, and change nothing else.\n\nOur garden has two aple trees and a "
        "small pond. In the sumer we eat outside, and the childern feed the fish every morning.",
    ),
    "tool calls": (
        _call(
            "get_forecast",
            {"city": "Lisbon", "days": 3, "units": "celsius"},
            "What will the weather be in Nairobi over the next five days?",
        ),
        _call(
            "read_file",
            {"path": "src/main.py", "first_line": 1, "last_line": 40},
            "Show lines 10 to 25 of tests/unit/test_parser.py.",
        ),
        _call(
            "set_alarm",
            {"time": "07:30", "label": "wake up", "repeat": False},
            "Remind me to water the tomatoes at 18:00 every day.",
        ),
    ),
    "prose": (
        "Why do leaves change colour in autumn?",
        "Write a short story about a lighthouse keeper.",
        "What makes a good neighbour?",
        "Explain how a sailing boat can move against the wind.",
        "Describe a busy street market.",
    ),
}

MEASURED = {
    "copying": (
        _copy(
            "The museum's east wing will close for repairs on the first of March. Its maps and "
            "globes move to the reading room, where visitors may see them by appointment. School "
            "groups should enter through the garden gate and leave their bags with the porter."
        ),
        _copy(
            "The tenant shall pay the rent on the first day of each month. The tenant shall keep "
            "the premises clean, and shall tell the landlord of any damage within seven days. The "
            "landlord shall give two days of notice before any visit."
        ),
        _copy(
            "server:\n  host: 127.0.0.1\n  port: 8443\n  workers: 6\nlogging:\n  level: warning\n"
            "  file: /var/log/orders.log\ncache:\n  size_mb: 256\n  expiry_seconds: 900"
        ),
        _copy(
            "Soak the lentils for an hour, then drain them. Fry one chopped onion in olive oil "
            "until it is soft, and stir in the cumin and the lentils. Cover with stock, simmer for "
            "twenty minutes, and finish with lemon juice and parsley."
        ),
    ),
    "editing": (
        _edit(
            "Rename the class to Wallet.",
            "class Account:\n    def __init__(self, owner):\n        self.owner = owner\n"
            "        self.balance = 0\n\n    def deposit(self, amount):\n"
            "        self.balance += amount\n        return self.balance",
        ),
        _edit(
            "Add a docstring.",
            "def longest_line(path):\n    best = ''\n    with open(path) as file:\n"
            "        for line in file:\n            if len(line) > len(best):\n"
            "                best = line\n    return best.strip()",
        ),
        "Rewrite this note with Thursday in place of Monday.\n\nThe team meeting has moved to "
        "Monday at ten. Please bring your notes on the spring catalogue, and tell the front desk "
        "by Monday morning if you cannot come.",
        "Correct the grammar, and change nothing else.\n\nMy brother work at a bakery near the "
        "station. He get up at four every morning, and the first loaves is ready before the "
        "commuters arrives.",
    ),
    "tool calls": (
        _call(
            "book_table",
            {"restaurant": "The Olive Tree", "guests": 2, "time": "19:00", "outdoors": False},
            "Book a table for six at The Copper Kettle at 20:30.",
        ),
        _call(
            "search_orders",
            {"customer_id": "C-1001", "status": "shipped", "limit": 10},
            "Find the last five cancelled orders of customer C-48213.",
        ),
        _call(
            "convert_currency",
            {"amount": 100, "from_currency": "USD", "to_currency": "EUR"},
            "How much is 2500 JPY in GBP?",
        ),
        _call(
            "create_ticket",
            {"title": "Printer is offline", "priority": "low", "team": "facilities"},
            "Tell the network team urgently that the warehouse scanners cannot connect.",
        ),
    ),
    "prose": (
        "How do migrating birds find their way?",
        "Write a short story about a child who finds an old key.",
        "What should I think about before adopting a rabbit?",
        "Describe a mountain village in the early morning.",
    ),
}
