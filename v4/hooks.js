// For `node --import ./v4/hooks.js`: gives Effect 4 to a process that runs from this repository.
import { register } from "node:module"
import { isMainThread } from "node:worker_threads"

if (isMainThread) register(import.meta.url)

const root = new URL("..", import.meta.url)

export const resolve = (specifier, context, next) => {
  const { parentURL = "" } = context
  if (/^@?effect(\/|$)/.test(specifier)) return next(specifier, { ...context, parentURL: import.meta.url })
  // The compiled package knows its own `#effect`.
  if (parentURL.endsWith(".js")) return next(specifier, context)
  const [, own, file = "/index"] = /^(#effect|effect-connection-pool)(?:\/v4)?(\/.+)?$/.exec(specifier) ?? []
  return next(own ? `${root.href}src/${own === "#effect" ? "effect4" : "entries"}${file}.ts` : specifier, context)
}
