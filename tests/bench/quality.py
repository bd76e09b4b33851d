#!/usr/bin/env python3
"""How well search_files ranks on public retrieval sets: nDCG@10, beside baselines computed in the same run.

    python tests/bench/quality.py [--queries N] SET...

A SET is a path into a copy of one of these GitHub repositories:

  google-deepmind/xquad              xquad.en.json, xquad.zh.json, ...    a note is a paragraph
  lxucs/CapRetrieval                 dataset/CapRetrieval, ...En          a note is a caption
  snap-research/locomo               data/locomo10.json                   a note is a session of a conversation
  oussbenk/cranfield-trec-dataset    the folder itself                    a note is an abstract, headed by its title

Each of LoCoMo's conversations is searched apart, without the adversarial questions. Queries that have no relevant
document are left out. Notes get random names, and the baselines get the same text:

  FTS5      SQLite's, with the `porter unicode61` tokenizer and a query's words joined by OR
  bigrams   BM25 (k1 1.2, b 0.75) over words, and pairs of characters in scripts that have no spaces
  bm25s     with the language's stemmer, or jieba's search mode, and whichever of its stop lists scores best, or none;
            only if installed: pip install -r tests/bench/requirements.txt
"""

import json
import logging
import math
import random
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean

from common import MARKS, any_of, argument_parser, notes_folder, require, search, start, terms

try:
    import bm25s
    import jieba
    import Stemmer
except ImportError:
    bm25s = None

DEPTH, K1, B, ADVERSARIAL = 10, 1.2, 0.75, 5
WORD = re.compile(rf"[\w{MARKS}]+")
STOP_LISTS = {
    "en": ["EN", "EN_PLUS"],
    "de": ["GERMAN"],
    "es": ["SPANISH"],
    "ru": ["RUSSIAN"],
    "tr": ["TURKISH"],
    "zh": ["CHINESE"],
}

# A reader returns a set's language and its collections. A collection is ({id: text}, [(query, {id: grade})]).


def read_xquad(path):
    paragraphs = [part for article in json.loads(path.read_bytes())["data"] for part in article["paragraphs"]]
    queries = [(qa["question"], {number: 1}) for number, part in enumerate(paragraphs) for qa in part["qas"]]
    return path.stem.rpartition(".")[2], [(dict(enumerate(part["context"] for part in paragraphs)), queries)]


def read_captions(folder):
    captions, rows = (
        [json.loads(line) for line in (folder / name).read_bytes().splitlines()]
        for name in ("candidates.jsonl", "queries.jsonl")
    )
    queries = [(row["query"], {hit["id"]: hit["score"] for hit in row["positives"]}) for row in rows]
    return "en" if folder.name.endswith("En") else "zh", [({row["id"]: row["text"] for row in captions}, queries)]


def read_locomo(path):
    collections = []
    for sample in json.loads(path.read_bytes()):
        talk, sessions, queries = sample["conversation"], {}, []
        for key in filter(re.compile(r"session_\d+").fullmatch, talk):
            turns = (f"{turn['speaker']}: {turn['text']} {turn.get('blip_caption', '')}".strip() for turn in talk[key])
            sessions[key] = "\n\n".join([talk[f"{key}_date_time"], *turns])
        for qa in sample["qa"]:
            cited = [f"session_{number}" for number in re.findall(r"D(\d+):", " ".join(qa["evidence"]))]
            if qa["category"] != ADVERSARIAL:
                queries.append((qa["question"], {key: 1 for key in cited if key in sessions}))
        collections.append((sessions, queries))
    return "en", collections


def read_cranfield(folder):
    def fields(file, tag):
        found = re.findall(rf"(?s)<{tag}>(.*?)</{tag}>", (folder / file).read_bytes().decode())
        return [" ".join(text.split()) for text in found]

    documents = zip(*(fields("cran.all.1400.xml", tag) for tag in ("docno", "title", "text")))
    abstracts = {number: f"# {title}\n\n{text.removeprefix(title).strip()}" for number, title, text in documents}
    judged = defaultdict(dict)
    for topic, _, number, grade in map(str.split, (folder / "cranqrel.trec.txt").read_text().strip().splitlines()):
        if int(grade) > 0:
            judged[int(topic)][number] = 1
    # The judgments number the queries by their place in the file, not by <num>.
    queries = [(text, judged[place]) for place, text in enumerate(fields("cran.qry.xml", "title"), 1)]
    return "en", [(abstracts, queries)]


def reader_for(path):
    if path.is_file() and path.suffix == ".json":
        return read_locomo if path.name.startswith("locomo") else read_xquad if path.name.startswith("xquad") else None
    if (path / "candidates.jsonl").exists():
        return read_captions
    return read_cranfield if (path / "cran.qry.xml").exists() else None


def prepared(collections, most):
    """At most `most` queries in all. Documents are shuffled and numbered, so that no tie favours the answer."""
    chance = random.Random(0)
    usable = [(at, query) for at, (_, queries) in enumerate(collections) for query in queries if query[1]]
    chosen = chance.sample(usable, min(most, len(usable)))
    for at, (documents, _) in enumerate(collections):
        places = {key: place for place, key in enumerate(chance.sample(list(documents), len(documents)))}
        queries = [query for source, query in chosen if source == at]
        grades = [{places[key]: grade for key, grade in relevant.items()} for _, relevant in queries]
        if queries:
            yield [documents[key] for key in places], [text for text, _ in queries], grades


# A ranker returns, for each query, the places in `texts` of its best hits.


def rank_memnook(texts, queries):
    chance = random.Random(0)
    names = {"".join(chance.choices("bcdfghjklmnpqrtvwxz", k=12)) + ".md": place for place in range(len(texts))}
    with notes_folder() as root:
        for name, place in names.items():
            (root / name).write_bytes(f"{texts[place]}\n".encode())
        with start(root) as client:
            rankings = [[names[path] for path in search(client, query, DEPTH)] for query in queries]
    require(any(rankings), "no query found anything")
    require(all(len(set(ranking)) == len(ranking) for ranking in rankings), "a note was listed twice")
    return rankings


def rank_fts5(texts, queries):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE notes USING fts5(text, tokenize='porter unicode61')")
        database.executemany("INSERT INTO notes(rowid, text) VALUES (?, ?)", enumerate(texts))
        select = f"SELECT rowid FROM notes(?) ORDER BY rank LIMIT {DEPTH}"
        return [[row for (row,) in database.execute(select, [any_of(WORD.findall(query))])] for query in queries]


def rank_bigrams(texts, queries):
    documents, postings, rankings = [terms(text) for text in texts], defaultdict(dict), []
    average = mean(map(len, documents))
    for place, document in enumerate(documents):
        for term, count in Counter(document).items():
            postings[term][place] = count * (K1 + 1) / (count + K1 * (1 - B + B * len(document) / average))
    for query in queries:
        scores = Counter()
        for term in terms(query):
            rarity = math.log((len(texts) + 1) / (len(postings[term]) + 0.5))
            scores.update({place: rarity * weight for place, weight in postings[term].items()})
        rankings.append([place for place, _ in scores.most_common(DEPTH)])
    return rankings


def rank_bm25s(split, stem, stop_words, texts, queries):
    def tokens(text):
        return stem([word for word in split(text.lower()) if WORD.search(word) and word not in stop_words])

    engine = bm25s.BM25()
    engine.index([tokens(text) for text in texts], show_progress=False)
    rankings = []
    for words in map(tokens, queries):
        scores = Counter(dict(enumerate(engine.get_scores(words).tolist() if words else [])))
        rankings.append([place for place, score in scores.most_common(DEPTH) if score > 0])
    return rankings


def bm25s_rankers(language):
    """One for each stop list, and one without. None if the language has neither a stemmer nor a segmenter."""
    if not bm25s:
        return []
    jieba.setLogLevel(logging.WARNING)
    split = jieba.lcut_for_search if language == "zh" else WORD.findall
    try:
        stem = list if language == "zh" else Stemmer.Stemmer(language).stemWords
    except KeyError:
        return []
    lists = [getattr(bm25s.stopwords, f"STOPWORDS_{name}") for name in STOP_LISTS.get(language, [])]
    return [partial(rank_bm25s, split, stem, set(words)) for words in [(), *lists]]


def ndcg(ranking, grades):
    found, ideal = [grades.get(place, 0) for place in ranking], sorted(grades.values(), reverse=True)
    gains = [sum(grade / math.log2(1 + rank) for rank, grade in enumerate(row[:DEPTH], 1)) for row in (found, ideal)]
    return gains[0] / gains[1]


def score(ranker, collections):
    pairs = (pair for texts, queries, grades in collections for pair in zip(ranker(texts, queries), grades))
    return 100 * mean(ndcg(*pair) for pair in pairs)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    parser.add_argument("--queries", type=int, default=500, metavar="N", help="a seeded sample of each (default: 500)")
    options = parser.parse_args()
    if unknown := [str(path) for path in options.sets if not reader_for(path)]:
        parser.error(f"not one of the sets above: {', '.join(unknown)}")
    if options.queries < 1:
        parser.error("--queries must be at least 1")
    row = "{:<24}{:>7}{:>9}{:>9}{:>7}{:>9}{:>7}   {}".format
    print(row("nDCG@10", "notes", "queries", "memnook", "FTS5", "bigrams", "bm25s", "against the best"))
    for path in map(Path.resolve, options.sets):
        language, collections = reader_for(path)(path)
        collections = list(prepared(collections, options.queries))
        ours, *others = (score(ranker, collections) for ranker in (rank_memnook, rank_fts5, rank_bigrams))
        others += sorted(score(ranker, collections) for ranker in bm25s_rankers(language))[-1:]
        sizes = (sum(len(collection[part]) for collection in collections) for part in (0, 1))
        figures = [f"{value:.1f}" for value in (ours, *others)] + ["-"] * (3 - len(others))
        lead = f"{ours - max(others):+.1f}, ratio {ours / (max(others) or math.nan):.3f}"
        print(row(path.name, *sizes, *figures, lead), flush=True)


if __name__ == "__main__":
    main()
