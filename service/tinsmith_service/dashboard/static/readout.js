// The table under a chart: its legend, and its values as text.

export class Readout {
  constructor(figure) {
    this.table = figure.querySelector(".readout");
    this.voice = figure.querySelector("[aria-live]");
  }

  /** Each row is `{label, title, colour, cells}`. The rows' elements stay, so that a name can be selected or hovered. */
  show(heads, rows) {
    Object.assign(this, { heads, rows });
    const [head, body] = [this.table.tHead.rows[0], this.table.tBodies[0]];
    fill(head, "th", ["", ...heads]);
    while (body.rows.length > rows.length) body.deleteRow(-1);
    for (const [index, { label, title, colour, cells }] of rows.entries()) {
      const row = body.rows[index] ?? body.insertRow();
      if (!row.cells.length) row.append(Object.assign(document.createElement("th"), { scope: "row" }));
      fill(row, "td", [label, ...cells]);
      row.cells[0].title = title;
      row.style.setProperty("--colour", colour);
    }
  }

  get text() {
    const said = ({ label, cells }) => [label, ...cells.map((cell, index) => cell && `${this.heads[index]} ${cell}`)];
    return this.rows.map((row) => said(row).filter(Boolean).join(", ")).join("; ");
  }

  /** Only for what the user asked, since a screen reader would otherwise speak at every refresh. */
  say(text) {
    this.voice.textContent = text;
  }
}

function fill(row, tag, texts) {
  while (row.cells.length > texts.length) row.deleteCell(-1);
  for (const [index, text] of texts.entries()) {
    const cell = row.cells[index] ?? row.appendChild(document.createElement(tag));
    if (cell.textContent !== text) cell.textContent = text;
  }
}
