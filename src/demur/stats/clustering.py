"""Hierarchical clustering of unit vectors: into an unknown number of groups, or into class prototypes."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Two clusters are separate if their mutual cosine similarity is below the internal one by this ratio and this gap.
_MAX_SIMILARITY_RATIO, _MIN_SIMILARITY_GAP = 0.5, 0.1
_MAX_CLUSTERED_VECTORS = 2000
_IMAGES_PER_PROTOTYPE = 3
_MIN_PROTOTYPE_SIZE = 2  # so that no guard holds the features of one image, and no single outlier is a prototype


def cluster_unit_vectors(count: int, get_vectors: Callable[[np.ndarray], Tensor]) -> Tensor:
    """Return the (count,) cluster ids, 0 for the largest. `get_vectors` maps N indices to their (N, D) vectors.

    Of more than 2,000 vectors, a sample is clustered, and each vector is assigned to the nearest centroid.
    """
    stride = math.ceil(count / _MAX_CLUSTERED_VECTORS)
    sample = get_vectors(np.arange(0, count, stride))
    cluster_ids = torch.empty(len(sample), dtype=torch.long)
    for cluster_id, members in enumerate(_cut_dendrogram((sample @ sample.T).double().numpy())):
        cluster_ids[members] = cluster_id
    if stride > 1:
        centroids, batches = compute_unit_centroids(sample, cluster_ids), np.array_split(np.arange(count), stride)
        cluster_ids = torch.cat([(get_vectors(batch) @ centroids.T).argmax(1) for batch in batches])
    return cluster_ids.bincount().argsort(descending=True, stable=True).argsort()[cluster_ids]


def compute_unit_centroids(vectors: Tensor, cluster_ids: Tensor) -> Tensor:
    """Return the (K, D) L2-normalized means of the (N, D) `vectors` in each cluster."""
    return F.normalize(F.one_hot(cluster_ids).float().T @ vectors)


def _cut_dendrogram(cosines: np.ndarray) -> list[list[int]]:
    """Return each cluster's indices. The average-linkage tree is split from its root while branches are separate."""
    from scipy.cluster.hierarchy import average, to_tree

    if len(cosines) == 1:
        return [[0]]
    clusters, nodes = [], [to_tree(average((1 - cosines[np.triu_indices(len(cosines), 1)]).clip(min=0)))]
    while nodes:
        node = nodes.pop()
        if not node.is_leaf() and _is_separable(cosines, node.left.pre_order(), node.right.pre_order()):
            nodes += [node.left, node.right]
        else:
            clusters.append(sorted(node.pre_order()))
    return sorted(clusters)


def _is_separable(cosines: np.ndarray, left: list[int], right: list[int]) -> bool:
    def compute_mean_cosine(members: list[int]) -> float:
        return (cosines[np.ix_(members, members)].sum() - len(members)) / max(1, len(members) * (len(members) - 1))

    within, between = max(compute_mean_cosine(left), compute_mean_cosine(right)), cosines[np.ix_(left, right)].mean()
    return bool(between < _MAX_SIMILARITY_RATIO * within and within - between > _MIN_SIMILARITY_GAP)


def compute_prototypes(vectors: Tensor, labels: Tensor) -> Tensor:
    """Return the (K, D) unit centroids of small Ward clusters in each class, or one zero row if there are none."""
    from scipy.cluster.hierarchy import fcluster, ward

    sums = [vectors[:0]]
    for rows in (vectors[labels == label] for label in labels.unique()):
        if len(rows) >= _MIN_PROTOTYPE_SIZE:
            cluster_count = max(1, len(rows) // _IMAGES_PER_PROTOTYPE)
            cluster_ids = fcluster(ward(torch.pdist(rows).numpy()), cluster_count, "maxclust")
            membership = F.one_hot(torch.from_numpy(cluster_ids).long()).float().T
            sums.append(membership[membership.sum(1) >= _MIN_PROTOTYPE_SIZE] @ rows)
    prototypes = F.normalize(torch.cat(sums))
    return prototypes if len(prototypes) else torch.zeros_like(vectors[:1])
