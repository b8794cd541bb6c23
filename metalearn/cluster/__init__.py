"""Getting stages onto ranks: in this process, in local ones, under torchrun, or through SLURM."""
