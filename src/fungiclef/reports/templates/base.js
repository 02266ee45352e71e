// Lazy loading of thumbnails, the two-pane image viewer, and the copy button of command blocks.
{
  const dataUrls = JSON.parse(document.getElementById("image-data").textContent);
  const viewer = document.getElementById("viewer");
  // A paneIndex of -1 is the last pane.
  const ARROW_KEY_ACTIONS = {
    ArrowUp: {paneIndex: 0, offset: -1},
    ArrowDown: {paneIndex: 0, offset: 1},
    ArrowLeft: {paneIndex: -1, offset: -1},
    ArrowRight: {paneIndex: -1, offset: 1},
  };

  // The data URL of an image that failed to decode is "".
  const getDataUrl = (thumbnail) => dataUrls[thumbnail.dataset.imageIndex];
  const findReadableThumbnails = (imageRow) => [...imageRow.querySelectorAll(".thumbnail")].filter(getDataUrl);

  function loadThumbnail(thumbnail) {
    const dataUrl = getDataUrl(thumbnail);
    thumbnail.replaceChildren(dataUrl ? Object.assign(new Image(), {src: dataUrl, alt: ""}) : "Unreadable");
    thumbnail.disabled = !dataUrl;
  }

  const viewportObserver = new IntersectionObserver((entries) => {
    for (const {target} of entries.filter((entry) => entry.isIntersecting)) {
      loadThumbnail(target);
      viewportObserver.unobserve(target);
    }
  }, {rootMargin: "1500px"});
  document.querySelectorAll(".thumbnail").forEach((thumbnail) => viewportObserver.observe(thumbnail));

  // Returns a pane with one full-size image and a selector for each of `thumbnails`.
  function createPane(thumbnails, clickedThumbnail) {
    const pane = document.getElementById("viewer-pane").content.firstElementChild.cloneNode(true);
    const fullImage = pane.querySelector(".full-image");
    const selectors = thumbnails.map((thumbnail) => thumbnail.cloneNode());
    let currentIndex = 0;

    function showImage(imageIndex) {
      currentIndex = (imageIndex + thumbnails.length) % thumbnails.length;
      const caption = thumbnails[currentIndex].closest(".image-row").querySelector("figcaption");
      pane.querySelector("figcaption").replaceChildren(...caption.cloneNode(true).childNodes);
      fullImage.src = getDataUrl(thumbnails[currentIndex]);
      selectors.forEach((selector, index) => selector.setAttribute("aria-current", index === currentIndex));
    }

    selectors.forEach((selector, index) => {
      loadThumbnail(selector);
      selector.classList.toggle("row-start", index > 0 && !thumbnails[index].previousElementSibling);
      selector.onclick = () => showImage(index);
    });
    pane.querySelector(".pane-thumbnails").append(...selectors);
    pane.advanceImage = (offset) => showImage(currentIndex + offset);
    fullImage.onclick = () => pane.advanceImage(1);
    showImage(Math.max(thumbnails.indexOf(clickedThumbnail), 0));
    return pane;
  }

  function openViewer(clickedThumbnail) {
    const comparison = clickedThumbnail.closest(".comparison");
    const [firstRow, ...otherRows] = comparison?.querySelectorAll(".image-row") ?? [clickedThumbnail.closest(".image-row")];
    const panes = [findReadableThumbnails(firstRow), otherRows.flatMap(findReadableThumbnails)]
      .filter((thumbnails) => thumbnails.length)
      .map((thumbnails) => createPane(thumbnails, clickedThumbnail));
    viewer.querySelector(".panes").replaceChildren(...panes);
    viewer.showModal();
  }

  async function copyCommands(button) {
    const commands = button.previousElementSibling;
    getSelection().selectAllChildren(commands);
    try {
      await navigator.clipboard.writeText(commands.textContent + "\n");
      button.textContent = "Copied";
    } catch {
      button.textContent = "Press Ctrl+C";  // a notebook's iframe may lack the clipboard permission
    }
  }

  document.addEventListener("click", ({target}) => {
    if (target.closest(".image-row .thumbnail")) openViewer(target.closest(".thumbnail"));
    if (target.matches(".copy-button")) copyCommands(target);
  });

  viewer.addEventListener("keydown", (event) => {
    if (!(event.key in ARROW_KEY_ACTIONS)) return;
    const {paneIndex, offset} = ARROW_KEY_ACTIONS[event.key];
    const panes = [...viewer.querySelectorAll(".pane")];
    panes.at(paneIndex).advanceImage(offset);
    event.preventDefault();
  });
}
