// Tagging of hard items, label correction, and the CSV export of both.
// Event handlers only write to `stores`. The items, the export tables and the exported files all derive from `reviewState`.
const reviewState = {};
{
  const reviewData = JSON.parse(document.getElementById("review-data").textContent);
  const stores = {
    tags: new AnnotationStore(reviewData.scopes, `tags-by-${reviewData.per}`, reviewData.tagsFile),
    corrections: new AnnotationStore(reviewData.scopes, "corrections", reviewData.correctionsFile),
  };
  const classes = new Map(reviewData.classes);  // display name -> [class id, species]
  const hardItemIds = new Set(reviewData.hardItemIds);
  const items = [...document.querySelectorAll(".item")];
  const exportFormats = {
    tags: {
      button: document.getElementById("export-tags"),
      noun: "tag",
      header: ["id", "error_class", "per"],
      toRow: (itemId, errorClass) => [itemId, errorClass, reviewData.per],
    },
    corrections: {
      button: document.getElementById("export-corrections"),
      noun: "label",
      header: ["image_path", "class_id", "species"],
      toRow: (imageId, className) => [imageId, ...(classes.get(className) ?? ["", className])],
    },
  };

  // The item's image comes first, followed by the other images of its observation.
  const getImageIds = (item) => JSON.parse(item.dataset.imageIds);
  const getCorrectedLabels = (item) => getImageIds(item).map((imageId) => reviewState.corrections.values.get(imageId) ?? "");
  const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const hasUnsavedChanges = () => Object.values(stores).some((store) => store.hasUnsavedChanges);

  // Updates

  function setValues(kind, ids, value) {
    for (const id of ids) stores[kind].setValue(id, value);
    renderPage();
  }

  function setLabel(item, className) {
    const imageIds = getImageIds(item);
    const isWholeObservation = item.querySelector(".whole-observation")?.checked ?? true;
    setValues("corrections", isWholeObservation ? imageIds : imageIds.slice(0, 1), className);
  }

  // Extends the item's correction to the other images of its observation, or removes it from them.
  function setCorrectionScope(item, isWholeObservation) {
    const [label] = getCorrectedLabels(item);
    if (label) setValues("corrections", getImageIds(item).slice(1), isWholeObservation ? label : "");
  }

  function findClassName(text) {
    if (classes.has(text)) return text;
    return [...classes.keys()].find((className) => className.toLowerCase() === text.toLowerCase());
  }

  function submitClassInput(item, input) {
    const text = input.value.trim();
    const className = findClassName(text);
    delete input.dataset.isEditing;
    if (className || !text) {
      setLabel(item, className ?? "");
    } else {
      renderPage();
      Object.assign(item.querySelector(".input-error"), {hidden: false, textContent: `No such class: ${text}`});
    }
  }

  // Rendering

  // Describes the corrections of all images of the observation, including those made on other items.
  function describeCorrections(item, labels) {
    const descriptions = [...new Set(labels)].filter(Boolean).map((className) => {
      const count = labels.filter((label) => label === className).length;
      const isOtherImage = reviewData.per === "photo" && className !== labels[0];
      const images = formatCount(count, isOtherImage ? "other image" : "image");
      return className === item.dataset.label ? `Label kept for ${images}` : `${images} relabeled as ${className}`;
    });
    return descriptions.join("; ");
  }

  function renderItem(item) {
    const tagSelect = item.querySelector(".tag");
    if (tagSelect) tagSelect.value = reviewState.tags.values.get(item.dataset.id) ?? "";

    const labels = getCorrectedLabels(item);
    const isUniform = labels.every((label) => label === labels[0]);
    const checkbox = item.querySelector(".whole-observation");
    const selectedLabel = checkbox || isUniform ? labels[0] : "";
    // Without a correction, the checkbox only selects the scope of the next one.
    if (checkbox && selectedLabel) checkbox.checked = isUniform;

    const buttons = [...item.querySelectorAll(".label-option")];
    buttons.forEach((button) => button.setAttribute("aria-pressed", button.value === selectedLabel));
    const hasButton = buttons.some((button) => button.value === selectedLabel);
    const input = item.querySelector(".class-input");
    if (!input.dataset.isEditing) input.value = hasButton ? "" : selectedLabel;

    const description = describeCorrections(item, labels);
    Object.assign(item.querySelector(".correction-status"), {hidden: !description, textContent: description});
    item.querySelector(".input-error").hidden = true;
  }

  function renderTagFractions() {
    const tags = [...reviewState.tags.values].filter(([itemId]) => hardItemIds.has(itemId)).map(([, tag]) => tag);
    for (const row of document.querySelectorAll("[data-error-class]")) {
      const count = tags.filter((tag) => tag === row.dataset.errorClass).length;
      const percentage = `${(100 * count / Math.max(tags.length, 1)).toFixed(1)}%`;
      row.querySelector(".track span").style.width = percentage;
      row.querySelector(".bar b").textContent = tags.length ? percentage : "–";
    }
    document.getElementById("tagged-count")?.replaceChildren(`${tags.length} tagged`);
  }

  // `actions` maps a button's text to its click handler.
  function createTableRow(cellTexts, actions) {
    const row = document.createElement("tr");
    for (const textContent of cellTexts) Object.assign(row.insertCell(), {textContent, className: "align-left"});
    const actionCell = row.insertCell();
    for (const [textContent, onclick] of Object.entries(actions)) {
      actionCell.append(Object.assign(document.createElement("button"), {textContent, onclick}), " ");
    }
    return row;
  }

  function createConflictRows(kind) {
    const {values, replacedValues} = reviewState[kind];
    return [...replacedValues].map(([id, replacedValue]) => createTableRow([id, values.get(id) ?? "(deleted)", replacedValue], {
      Restore: () => setValues(kind, [id], replacedValue),
      Discard: () => {
        stores[kind].discardReplacedValue(id);
        renderPage();
      },
    }));
  }

  function setTableRows(containerId, rows) {
    const container = document.getElementById(containerId);
    container.hidden = !rows.length;
    container.querySelector("tbody").replaceChildren(...rows);
  }

  // Lists every exported row, since an export also contains items that this page does not show.
  function renderExports() {
    for (const [kind, {button, noun}] of Object.entries(exportFormats)) {
      const {values} = reviewState[kind];
      Object.assign(button, {textContent: `Export ${formatCount(values.size, noun)}`, hidden: !values.size});
      const rows = [...values].map(([id, value]) => createTableRow([id, value], {Remove: () => setValues(kind, [id], "")}));
      setTableRows(`${kind}-rows`, rows);
    }

    const conflictRows = Object.keys(stores).flatMap(createConflictRows);
    setTableRows("conflict-rows", conflictRows);
    const conflictText = `${formatCount(conflictRows.length, "conflict")} with your file`;
    Object.assign(document.getElementById("conflict-link"), {hidden: !conflictRows.length, textContent: conflictText});

    const isEmpty = !conflictRows.length && !reviewState.tags.values.size && !reviewState.corrections.values.size;
    document.getElementById("export-bar").hidden = isEmpty;
    document.getElementById("export-contents").hidden = isEmpty;
    if (hasUnsavedChanges()) {
      const status = document.getElementById("storage-status");
      status.textContent = "Browser storage is unavailable: export before you leave.";
      status.classList.add("badge", "warning");
    }
  }

  function renderPage() {
    for (const [kind, store] of Object.entries(stores)) reviewState[kind] = store.readState();
    items.forEach(renderItem);
    renderTagFractions();
    renderExports();
  }

  // Export

  // A leading apostrophe keeps a spreadsheet from evaluating the text as a formula.
  function formatCsvCell(value) {
    if (typeof value !== "string") return value;
    return `"${value.replace(/^[=+\-@\t\r']/, "'$&").replaceAll('"', '""')}"`;
  }

  function exportCsv(kind) {
    const {header, toRow} = exportFormats[kind];
    const {values} = reviewState[kind];
    const exportId = stores[kind].recordExport(values);
    const rows = [[...header, "export_id"], ...[...values].map(([id, value]) => [...toRow(id, value), exportId])];
    const lines = rows.map((row) => row.map(formatCsvCell).join(","));
    const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\n"), "\n"], {type: "text/csv"}));
    Object.assign(document.createElement("a"), {href, download: `${kind}.csv`}).click();
  }

  // Events

  function addItemListeners(item) {
    item.querySelector(".tag")?.addEventListener("change", ({target}) => setValues("tags", [item.dataset.id], target.value));
    item.querySelector(".whole-observation")?.addEventListener("change", ({target}) => setCorrectionScope(item, target.checked));
    for (const button of item.querySelectorAll(".label-option")) {
      button.onclick = () => setLabel(item, button.getAttribute("aria-pressed") === "true" ? "" : button.value);
    }
    item.querySelector(".edit-label")?.addEventListener("click", ({target}) => {
      target.hidden = true;
      item.querySelector(".label-editor").hidden = false;
    });

    const input = item.querySelector(".class-input");
    input.oninput = () => (input.dataset.isEditing = "true");
    input.onchange = () => submitClassInput(item, input);
    input.onblur = () => {  // no change event fires if the text was typed back to its initial value
      if (input.dataset.isEditing) {
        delete input.dataset.isEditing;
        renderItem(item);
      }
    };
  }

  items.forEach(addItemListeners);
  for (const [kind, {button}] of Object.entries(exportFormats)) button.onclick = () => exportCsv(kind);

  // Another tab fires one storage event for each key that it writes, so the renders are debounced.
  let renderTimer;
  addEventListener("storage", () => {
    clearTimeout(renderTimer);
    renderTimer = setTimeout(renderPage);
  });
  addEventListener("pageshow", renderPage);  // a page in the back/forward cache receives no storage events
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedChanges()) event.preventDefault();
  });
  renderPage();
}
