"""Renders a template to a self-contained HTML file."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from flower_dsgdam.atomic_files import write_atomically

_TEMPLATES = Environment(
    loader=PackageLoader("flower_dsgdam.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def to_data_url(image: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(image).decode()}"


def to_svg_url(figure: Figure) -> str:
    buffer = BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return to_data_url(buffer.getvalue(), "image/svg+xml")


def write_page(output_directory: Path, template_name: str, **context: object) -> Path:
    """Write `report.html` to `output_directory`, and return its path."""
    path = output_directory / "report.html"
    html = _TEMPLATES.get_template(template_name).render(context)
    # Python decodes a file name that is not UTF-8 to lone surrogates, which cannot be encoded.
    write_atomically(path, html.encode(errors="replace"))
    return path
