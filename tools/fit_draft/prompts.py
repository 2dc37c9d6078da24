"""Chat prompts for fitting, and others that share no topic or wording with them."""

import itertools
import random

TOPICS = """
gravity, photosynthesis, the water cycle, democracy, inflation, machine learning,
the internet, black holes, vaccines, climate change, the Roman Empire, electricity,
DNA, evolution, volcanoes, the solar system, recycling, meditation, jazz, chess,
friendship, coffee, exercise, sleep, the ocean, rainforests, computers, databases,
cloud computing, encryption, renewable energy, the human heart, ancient Egypt,
the French Revolution, poetry, painting, cooking, gardening, football, travel,
mathematics, algebra, statistics, philosophy, psychology, marketing, teamwork,
leadership, education, reading, music, photography, cats, dogs, birds, the moon,
the weather, earthquakes, bacteria, nutrition, Python, JavaScript, Linux, robots,
neural networks, social media, banking, taxes, trains, airplanes, Paris, Japan,
China, New York, winter, libraries, history, chemistry, language, time management
""".replace("\n", " ").split(",")

TOPIC_REQUESTS = (
    "What is {}?",
    "Explain {} in simple terms.",
    "Tell me about {}.",
    "Why is {} important?",
    "Write a short story about {}.",
    "List three facts about {}.",
    "Give me some tips for learning about {}.",
    "What are the advantages and disadvantages of {}?",
    "Write an email to a colleague about {}.",
    "How does {} work?",
)

CODING_TASKS = """
adds two numbers, reverses a string, checks whether a number is prime, sorts a list,
computes a factorial, finds the largest number in a list, counts words in a text,
reads a file, removes duplicates from a list, checks for a palindrome,
returns the Fibonacci numbers, computes an average, merges two dictionaries,
does a binary search, counts vowels, converts Celsius to Fahrenheit
""".replace("\n", " ").split(",")

CODING_REQUESTS = (
    "Write a Python function that {}.",
    "Show me code that {}.",
    "How do I write a program that {}?",
)

HELD_OUT = (
    "Describe the life of a honey bee.",
    "Who was Isaac Newton?",
    "Suggest a plan for a weekend in the mountains.",
    "Can you help me prepare for a job interview?",
    "Where does chocolate come from?",
    "Compare bicycles and cars for getting to work.",
    "Implement a stack class with push and pop.",
    "I need a function to multiply all numbers in an array.",
    "Summarize the plot of Romeo and Juliet.",
    "What should I pack for a camping trip?",
    "How can I save money on groceries?",
    "Name the main causes of air pollution.",
    "Compose a thank-you note for my neighbour.",
    "When did people start using paper?",
    "Teach me to tie a shoelace.",
    "Is it safe to swim during a thunderstorm?",
)


def fitting_prompts(seed: int) -> list[str]:
    pairs = [
        *itertools.product(TOPIC_REQUESTS, TOPICS),
        *itertools.product(CODING_REQUESTS, CODING_TASKS),
    ]
    random.Random(seed).shuffle(pairs)
    return [request.format(subject.strip()) for request, subject in pairs]
