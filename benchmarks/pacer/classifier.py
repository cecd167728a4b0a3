"""The attack: tell two kinds of reply apart by the sizes and gaps of TLS records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from benchmarks.pacer.observer import Capture

FOLDS = 5
_QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
_SEGMENTS = 8


# On a busy machine, OpenMP's threads wait for each other far longer than they work.
@threadpool_limits.wrap(limits=1)
def attack(
    captures: Sequence[Capture],
    secrets: Sequence[bool],
    subjects: Sequence[str],
    steps: Sequence[int] | None = None,
) -> dict[str, Any]:
    """The AUC of each model, trained anew, on subjects that it has not seen."""
    labels = np.array(secrets)
    models = {
        "size_ngrams": (
            make_pipeline(
                TfidfVectorizer(ngram_range=(1, 4), min_df=2, sublinear_tf=True),
                LogisticRegression(C=10, max_iter=1000),
            ),
            np.array([" ".join(map(str, capture.sizes)) for capture in captures], dtype=object),
        ),
        "size_and_gap_trees": (
            HistGradientBoostingClassifier(random_state=0),
            np.array([_statistics(capture) for capture in captures]),
        ),
    }
    splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    result: dict[str, Any] = {"auc": {}, "auc_within_step": {}}
    for name, (model, inputs) in models.items():
        scores, folds = np.zeros(len(labels)), np.zeros(len(labels), dtype=int)
        for fold, (train, test) in enumerate(splitter.split(inputs, labels, subjects)):
            scores[test] = model.fit(inputs[train], labels[train]).predict_proba(inputs[test])[:, 1]
            folds[test] = fold
        result["auc"][name] = auc_within_groups(labels, scores, folds)
        if steps is not None:
            groups = folds + FOLDS * np.array(steps)
            result["auc_within_step"][name] = auc_within_groups(labels, scores, groups)
    return result


def auc_within_groups(labels: Any, scores: Any, groups: Any) -> float:
    """Of the pairs that differ in label and are in one group, the share ranked rightly."""
    right = pairs = 0.0
    for group in np.unique(groups):
        inside = groups == group
        if count := labels[inside].sum() * (~labels[inside]).sum():
            right += count * roc_auc_score(labels[inside], scores[inside])
            pairs += count
    return round(float(right / pairs), 4)


def _statistics(capture: Capture) -> list[float]:
    sizes, gaps = np.array(capture.sizes), np.diff(capture.times, prepend=0)
    features = [len(sizes), sizes.sum(), capture.times[0], capture.times[-1]]
    # The head and the end are no tokens, and would swamp the means.
    for series in (sizes[1:-1], gaps[1:]):
        features += [series.mean(), series.std(), *np.quantile(series, _QUANTILES)]
        features.append(np.abs(np.diff(series, prepend=series[0])).mean())
        # Stretch by stretch, in case the clock's jitter changes where the text ends.
        for part in np.array_split(series, _SEGMENTS):
            spread = np.abs(part - np.median(series))
            features += [part.mean(), part.std(), np.median(spread)] if len(part) else [0, 0, 0]
    return features
