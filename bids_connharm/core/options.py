"""Option values that both the parser and the methods need. It imports nothing, so that --help is quick."""

DEFAULT_CV = "5x3"  # Five folds, repeated three times.
ALPHA = 0.05  # A corrected p up to this is a finding.
DEFAULT_COVARIATES = ("age", "sex")
DEFAULT_PERMUTATIONS = 5000
DEVICES = ("auto", "cpu", "cuda")
NO_CUDA = (
    "CUDA was asked for, but {}. Use --device cpu, or pass a GPU in (docker run --gpus all, apptainer run "
    "--nv, sbatch --gres=gpu:1) and use a CUDA build of torch. A card older than Turing, such as a V100, or "
    "a driver for CUDA 12 needs the cu126 build."
)
FC_DENSITIES = (0.05, 0.1, 0.2)  # The shares of the edges that the graphs of FC keep.
EXPORT_FORMATS = ("npz", "mat", "folds")
SIMULATED_STUDY = "A study simulated by bids-connharm"  # its name in dataset_description.json
