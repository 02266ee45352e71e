// Pagination of the item lists, and the gallery's filters.
{
  const PAGE_SIZE = 20;

  function paginateItems(list, matchingItems, visibleCount = Number(list.dataset.initialCount)) {
    const visibleItems = new Set(matchingItems.slice(0, visibleCount));
    for (const item of list.querySelectorAll(".item")) item.hidden = !visibleItems.has(item);

    const status = list.querySelector(".pagination span");
    status.textContent = matchingItems.length ? `Showing ${visibleItems.size} of ${matchingItems.length}.` : "No matches.";
    const moreButton = list.querySelector(".pagination button");
    moreButton.hidden = visibleItems.size === matchingItems.length;
    moreButton.onclick = () => paginateItems(list, matchingItems, visibleCount + PAGE_SIZE);
  }

  function getSearchText(item) {
    const texts = [...item.querySelectorAll("figcaption, .predictions")].map((element) => element.textContent);
    return [item.dataset.imageIds, ...texts].join(" ").toLowerCase();
  }

  function initializeGallery(list) {
    const selectionFilter = document.getElementById("selection");
    const tagFilter = document.getElementById("tag-filter");
    const searchInput = document.getElementById("search");
    const itemsByIndex = new Map([...list.querySelectorAll(".item")].map((item) => [item.dataset.itemIndex, item]));

    function isMatch(item) {
      const tag = reviewState.tags.values.get(item.dataset.id) ?? "";
      const searchText = getSearchText(item);
      const searchTerms = searchInput.value.toLowerCase().split(/\s+/);
      return ["any", tag].includes(tagFilter.value) && searchTerms.every((term) => searchText.includes(term));
    }

    function applyFilters() {
      const {itemIndices, note} = selectionFilter.selectedOptions[0].dataset;
      const selectedItems = itemIndices.split(" ").map((itemIndex) => itemsByIndex.get(itemIndex));
      document.getElementById("selection-note").textContent = note;
      list.prepend(...selectedItems);
      paginateItems(list, selectedItems.filter(isMatch));
    }

    for (const link of document.querySelectorAll("[data-selection]")) {
      link.onclick = () => {
        selectionFilter.value = link.dataset.selection;
        tagFilter.value = "any";
        searchInput.value = "";
        applyFilters();
      };
    }
    selectionFilter.onchange = applyFilters;
    tagFilter.onchange = applyFilters;
    searchInput.oninput = () => {
      if (searchInput.value) selectionFilter.value = "all";
      applyFilters();
    };
    applyFilters();
  }

  const labelErrorList = document.querySelector("#labels .item-list");
  if (labelErrorList) paginateItems(labelErrorList, [...labelErrorList.querySelectorAll(".item")]);

  const galleryList = document.querySelector("#gallery .item-list");
  if (galleryList) initializeGallery(galleryList);
}
