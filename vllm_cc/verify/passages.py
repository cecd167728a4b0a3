"""The only text that verify sends. Prompts are cut from it."""

CORPUS = """\
The ferry left the harbour at six, and by seven the town had sunk behind the headland. Most of the \
passengers went below for coffee. An old woman stayed at the rail with a basket of seedlings, and \
told anyone who asked that the island had no trees because nobody had been stubborn enough.

To make bread, mix flour, water, salt and yeast, and leave the dough in a warm place until it has \
doubled. Fold it twice, shape it, and bake it in a very hot oven for about forty minutes. The loaf \
is done when it sounds hollow.

def merge(left, right):
    result = []
    while left and right:
        result.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
    return result + left + right

Question: A train covers 180 kilometres in two hours and a quarter. What is its average speed?
Answer: Two hours and a quarter is 2.25 hours, and 180 divided by 2.25 is 80 kilometres an hour.

Water expands when it freezes, which is why ice floats and why pipes burst in winter. A lake \
therefore freezes from the top down, and the ice shelters the fish beneath it until the spring.

Le marché ouvre à huit heures, et les premiers clients achètent du pain, des pommes et du fromage. \
Am Nachmittag regnet es oft, deshalb nehmen die meisten Leute einen Schirm mit.

{"order": 1042, "items": [{"name": "lamp", "price": 24.5}, {"name": "chair", "price": 61.0}]}

Dear Ms Okafor, thank you for your letter of the third of May. We are sorry that the parcel came \
late, and we have refunded the cost of delivery. Please tell us if anything else is missing.
"""

# Any trained language model goes on with a phrase that it has just read several times.
REFRAINS = (
    " red kite over green hill,",
    " one small boat and two oars,",
    " north, east, south, west,",
)
