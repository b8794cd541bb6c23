# The cluster that slurm/test-cluster starts.
partition: main
time: 20
ranks_per_node: 2
cpus_per_rank: 1
memory_per_rank_gb: null
