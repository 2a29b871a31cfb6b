"""The launch configurations in which the CUDA dense GEMM is tested."""

# split_k, cluster_n, cluster_m, passes, ctas_per_sm, lookahead
FORMS = [
    (1, 1, 1, 1, 1, 0),
    (1, 1, 1, 2, 2, 4),
    (2, 1, 1, 1, 1, 0),
    (3, 1, 1, 1, 1, 8),
    (6, 1, 1, 1, 1, 0),
    (1, 2, 1, 1, 1, 0),
    (1, 1, 2, 2, 1, 4),
    (1, 2, 2, 1, 1, 0),
    (1, 4, 1, 1, 1, 0),
    (1, 1, 4, 1, 1, 0),
]
