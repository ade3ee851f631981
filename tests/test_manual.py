import pytest

from docs import pages

PAGES = [pages.DOCS.parent / "README.md", *sorted(pages.DOCS.glob("*.md"))]


@pytest.mark.parametrize("page", list(filter(pages.code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_and_draws_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "runs").symlink_to(pages.DOCS.parent / "tests" / "stored_runs")
    pages.run(page, tmp_path)
    for picture in tmp_path.glob("*.png"):
        assert f"(images/{picture.name})" in page.read_text(encoding="utf-8")
