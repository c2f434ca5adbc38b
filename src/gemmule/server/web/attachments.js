// The images that wait to go with the next message: chosen, pasted or dropped.
import { element } from "./dom.js";

const MAX_BYTES = 40 << 20; // in base64, this nearly fills a request

export class Attachments {
  #urls = [];
  #tray;

  /** `refusal(file)` gives a reason not to take a file, if there is one. */
  constructor(tray, picker, refusal, complain) {
    this.#tray = tray;
    const add = async (files) => {
      for (const file of [...files]) {
        const reason = refusal(file) || (file.size > MAX_BYTES && `${file.name} is over ${MAX_BYTES >> 20} MiB. Scale it down.`);
        complain(reason || "");
        if (reason) return;
        await dataUrl(file).then((url) => this.set([...this.#urls, url]), () => complain(`${file.name} cannot be read.`));
      }
    };
    picker.addEventListener("change", () => add(picker.files).then(() => (picker.value = "")));
    document.addEventListener("paste", (event) => {
      // Office programs copy text together with a picture of it.
      if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
      event.preventDefault();
      add(event.clipboardData.files);
    });
    for (const kind of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(kind, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", kind === "dragover");
        if (kind === "drop") add(event.dataTransfer.files);
      });
    }
  }

  get urls() {
    return this.#urls;
  }

  set(urls) {
    this.#urls = urls;
    const button = (src, index) =>
      element(
        "button",
        { type: "button", ariaLabel: "Remove this image", onclick: () => this.set(urls.toSpliced(index, 1)) },
        element("img", { src, alt: "" }),
      );
    this.#tray.replaceChildren(...urls.map(button));
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}
