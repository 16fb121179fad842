// Stand-ins for what workerd lacks or forbids while a Worker starts, which is the only time it compiles WebAssembly.
// Pyodide inspects its surroundings as its modules load, so this module must be imported before them.

const restorers = [];

/** Set `owner[name]` to `value` until `finishStartup`, or until the returned function is called. */
export function replaceDuringStartup(owner, name, value) {
  const original = Object.getOwnPropertyDescriptor(owner, name);
  Object.defineProperty(owner, name, { value, configurable: true, writable: true });
  const restore = () => (original ? Object.defineProperty(owner, name, original) : delete owner[name]);
  restorers.push(restore);
  return restore;
}

export function finishStartup() {
  for (const restore of restorers.splice(0).reverse()) restore();
}

// Pyodide would take `process` to mean Node.
replaceDuringStartup(globalThis, "process", undefined);
// It would run its event loop through one MessageChannel, which workerd ties to a single request.
replaceDuringStartup(globalThis, "MessageChannel", undefined);

// Timers and entropy exist only inside a request.
replaceDuringStartup(globalThis, "setTimeout", (callback, delay) => {
  if (delay) throw new Error("A Worker cannot set a timer while it starts");
  queueMicrotask(callback);
  return 0;
});
replaceDuringStartup(crypto, "getRandomValues", (array) => {
  const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  bytes.set(bytes.map(() => Math.random() * 256));
  return array;
});

// Python may import an extension module during a request, so each binary is compiled once and found again by content.
const compiled = new Map();
const SAMPLED_BYTES = 65536;

function fingerprint(source) {
  const bytes = ArrayBuffer.isView(source)
    ? new Uint8Array(source.buffer, source.byteOffset, source.byteLength)
    : new Uint8Array(source);
  let hash = 0x811c9dc5;
  const stride = Math.ceil(bytes.length / SAMPLED_BYTES);
  for (let index = 0; index < bytes.length; index += stride) hash = Math.imul(hash ^ bytes[index], 0x01000193);
  return `${bytes.length}/${hash}`;
}

WebAssembly.Module = new Proxy(WebAssembly.Module, {
  construct(Module, [source]) {
    const key = fingerprint(source);
    if (!compiled.has(key)) compiled.set(key, new Module(source));
    return compiled.get(key);
  },
});

// A top-level await can wait only for microtasks, so these must not hand their work to another thread.
WebAssembly.compile = async (source) => new WebAssembly.Module(source);
WebAssembly.instantiate = async (source, imports) => {
  if (source instanceof WebAssembly.Module) return new WebAssembly.Instance(source, imports);
  const module = new WebAssembly.Module(source);
  return { module, instance: new WebAssembly.Instance(module, imports) };
};
