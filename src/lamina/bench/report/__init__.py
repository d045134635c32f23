"""Result files as Markdown, CSV, or one offline HTML page."""
