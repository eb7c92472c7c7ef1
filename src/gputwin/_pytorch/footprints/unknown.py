"""Kernels whose sizeable temporaries have no rule. A run that meets one says so."""

from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.footprints.script import Script, footprint

UNUSUAL_CONVOLUTIONS = "3D, grouped, dilated and transposed convolutions without cuDNN"
_FAMILIES = {
    "cuSOLVER's factorisations": (
        "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_lu_solve linalg_lu linalg_qr "
        "_linalg_svd _linalg_eigh linalg_eig _linalg_eigvals _linalg_solve_ex _linalg_det "
        "_linalg_slogdet linalg_lstsq linalg_solve_triangular triangular_solve cholesky "
        "cholesky_inverse _cholesky_solve_helper geqrf ormqr linalg_householder_product "
        "linalg_matrix_exp linalg_ldl_factor_ex linalg_ldl_solve lu_unpack"
    ),
    "cuFFT": "_fft_r2c _fft_c2r _fft_c2c",
    "unique, median, mode and bincount": (
        "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive median nanmedian "
        "mode bincount"
    ),
    "embedding bags": "_embedding_bag _embedding_bag_dense_backward _embedding_bag_forward_only",
    "CTC and distance kernels": "_ctc_loss _ctc_loss_backward _cdist_backward _pdist_backward",
    "margin losses and segment reductions": (
        "multi_margin_loss multilabel_margin_loss_forward segment_reduce"
    ),
    "masked selection and scattering": "masked_select masked_scatter_ put_",
    UNUSUAL_CONVOLUTIONS: (
        "slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d"
    ),
    "attention over packed sequences": (
        "_flash_attention_forward _flash_attention_backward _efficient_attention_forward "
        "_efficient_attention_backward"
    ),
}


def note_unknown(family: str) -> None:
    caveat(f"The temporaries of {family} are not counted")


def _note(family: str, names: str) -> None:
    @footprint(*names.split())
    def rule(script: Script, *arguments: object) -> None:
        note_unknown(family)


for _family in _FAMILIES.items():
    _note(*_family)
