// The search runs in a web worker, which browsers do not start from file://. There it runs in a hidden frame.
// Unless a polyfill has this file's name, the theme's offline plugin loads one from another host.
if (location.protocol === 'file:') {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      const frame = Object.assign(document.createElement('iframe'), {
        hidden: true,
        srcdoc: `<script src="${url}"></script>`,
      });
      const deliver = (target, data) => target.dispatchEvent(new MessageEvent('message', { data }));
      const loaded = new Promise((resolve) => (frame.onload = resolve)).then(() => {
        frame.contentWindow.postMessage = (data) => deliver(this, data);
      });
      this.postMessage = (data) => loaded.then(() => deliver(frame.contentWindow, data));
      document.body.append(frame);
    }
  };
}
