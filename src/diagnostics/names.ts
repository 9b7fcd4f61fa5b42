// How a process and its pools are known to the outside: on the status page, in metrics, and on the server.
import { randomBytes } from "node:crypto"
import { hostname } from "node:os"

/** PostgreSQL cuts a longer `application_name` short. */
const LONGEST_APPLICATION_NAME = 63
const LONGEST_POOL_PART = 24
/** A program that never closes its pools must not make series without end. */
const MOST_NUMBERED = 20

/** Drawn on first use, since a Cloudflare Worker may draw no random number while it loads. */
let mark: string | undefined

/** Containers share their host's name and their process's number often enough, so a random part follows. */
const processMark = (): string => (mark ??= `(${process.pid}-${randomBytes(2).toString("hex")})`)

/** Deno would ask for a permission that the drivers do not need. */
const hostName = (): string => ("Deno" in globalThis ? (process.env.HOSTNAME ?? "deno") : hostname())

export const instanceName = (): string => `${hostName()} ${processMark()}`

/** `shop@web-2 (71-a3f0)`: the pool, and the instance as its status page names it. */
export const applicationName = (label: string): string => {
  const start = `${label.slice(0, LONGEST_POOL_PART)}@${hostName()}`.replace(/[^ -~]/g, "?")
  return `${start.slice(0, LONGEST_APPLICATION_NAME - processMark().length - 1)} ${processMark()}`
}

const labelsInUse = new Set<string>()

/**
 * A pool's label is its name. Pools that were given none are numbered, as `default` and `default-2`, so that their metrics
 * stay apart. The same goes for their replicas and listeners.
 */
export const takeLabel = (name: string): { readonly label: string; readonly giveBack: () => void } => {
  if (!/^default(-listen|-replica-\d+)?$/.test(name)) return { label: name, giveBack: () => {} }
  const numbered = Array.from({ length: MOST_NUMBERED }, (_, n) => (n === 0 ? name : `${name}-${n + 1}`))
  const label = numbered.find((each) => !labelsInUse.has(each))
  if (!label) return { label: `${name}-others`, giveBack: () => {} }
  labelsInUse.add(label)
  return { label, giveBack: () => void labelsInUse.delete(label) }
}
