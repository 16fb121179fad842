// Boots npm's Pyodide with the Worker's files, and with the modules that Cloudflare's runtime gives the Python SDK.
import { replaceDuringStartup } from "./startup.mjs";
import * as cloudflareSocketsModule from "cloudflare:sockets";
import * as cloudflareWorkersModule from "cloudflare:workers";
import appContents from "./app.bin";
import appSizes from "./app.json";
import lockFile from "./pyodide/pyodide-lock.json";
import createPyodideModule from "./pyodide/pyodide.asm.mjs";
import interpreterBinary from "./pyodide/pyodide.asm.wasm";
import { loadPyodide } from "./pyodide/pyodide.mjs";
import standardLibrary from "./pyodide/python_stdlib.zip";
import * as sdkWorkflows from "./workflows.js";

const BUNDLE_URL = "bundle://pyodide/";
const APP_FOLDER = "/app";

export async function startInterpreter() {
  const pyodide = await loadFromBundle();
  await pyodide._api.initializeNodeSockFS(cloudflareSocketsModule.connect);
  pyodide.registerJsModule("_cloudflare_compat_flags", {
    ...Cloudflare.compatibilityFlags,
    python_workflows: true,
    python_workflows_implicit_dependencies: true,
  });
  pyodide.registerJsModule("_pyodide_entrypoint_helper", {
    cloudflareSocketsModule,
    cloudflareWorkersModule: { ...cloudflareWorkersModule, waitUntil },
    doAnImport: async (name) => (name === "python_modules/workers/workflows.js" ? sdkWorkflows : import(name)),
    patchWaitUntil() {},
  });
  unpackApp(pyodide.FS);
  pyodide.runPython(`import sys; sys.path[:0] = ["${APP_FOLDER}", "${APP_FOLDER}/python_modules"]`);
  return pyodide;
}

// Python only lends a future for the length of the call. Cloudflare's runtime keeps a copy too.
function waitUntil(future) {
  const kept = future.copy?.() ?? future;
  cloudflareWorkersModule.waitUntil(Promise.resolve(kept).finally(() => kept.destroy?.()));
}

async function loadFromBundle() {
  replaceDuringStartup(globalThis, "location", BUNDLE_URL);
  replaceDuringStartup(WebAssembly, "instantiateStreaming", async (_response, imports) => ({
    module: interpreterBinary,
    instance: new WebAssembly.Instance(interpreterBinary, imports),
  }));
  // Pyodide fetches two files, and reads only the standard library from the response.
  const restoreFetch = replaceDuringStartup(globalThis, "fetch", async () => ({
    ok: true,
    arrayBuffer: async () => standardLibrary,
  }));
  const pyodide = await loadPyodide({
    indexURL: BUNDLE_URL,
    packageBaseUrl: BUNDLE_URL,
    lockFileContents: { info: JSON.parse(lockFile).info, packages: {} },
    createPyodideModule,
  });
  restoreFetch(); // Now, because `pyodide.http` keeps the `fetch` that it finds when it is imported.
  return pyodide;
}

function unpackApp(files) {
  let offset = 0;
  for (const [name, size] of JSON.parse(appSizes)) {
    const [path, content] = [`${APP_FOLDER}/${name}`, new Uint8Array(appContents, offset, size)];
    offset += size;
    files.mkdirTree(path.slice(0, path.lastIndexOf("/")));
    files.writeFile(path, content);
    if (name.endsWith(".so")) new WebAssembly.Module(content);
  }
}
