from tests.models.table import PAGE, current_page


def test_the_docs_show_the_table_that_is_tested():
    assert PAGE.read_text() == current_page(), "run python -m tests.models.table"
