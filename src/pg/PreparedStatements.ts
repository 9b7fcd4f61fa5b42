import { randomBytes } from "node:crypto"
import type { Protocol } from "./internals.js"

/**
 * The server plans a prepared statement again after a schema change, but keeps the parameter types that it first
 * inferred. Preparing afresh at this age bounds how long those can be out of date.
 */
const LIFETIME = 5_000

/**
 * Parameter types that round or cut what they are given, and their arrays: "char", name, real, double precision,
 * money, date, time and timestamp. Kept after a column has been widened, they would lose data without an error.
 */
const lossyTypes = new Set([18, 19, 700, 701, 790, 1082, 1083, 1114, 1002, 1003, 1021, 1022, 791, 1182, 1183, 1115])

interface Entry {
  readonly seenAt: number
  name: string | undefined
  lossy: boolean
}

/** One connection's bounded cache. A text is prepared when it comes a second time. */
export class PreparedStatements {
  private readonly entries = new Map<string, Entry>()
  /** Connections can share a server session, as they do on PGlite, so no two may use the same name. */
  private readonly prefix = `ecp_${randomBytes(6).toString("hex")}_`
  private prepared = 0
  private describing: Entry | undefined = undefined

  constructor(
    private readonly protocol: Protocol,
    private readonly capacity: number
  ) {
    protocol.on("parameterDescription", ({ dataTypeIDs }: { dataTypeIDs: Array<number> }) => {
      if (this.describing) this.describing.lossy = dataTypeIDs.some((type) => lossyTypes.has(type))
      this.describing = undefined
    })
  }

  /** The name to run `text` under, if any. What it writes to the server is answered along with that statement. */
  nameFor(text: string, now: number): string | undefined {
    if (this.capacity === 0) return undefined
    const entry = this.entries.get(text)
    if (!entry || now - entry.seenAt >= LIFETIME) {
      this.forget(text)
      if (this.entries.size >= this.capacity) this.forget(this.entries.keys().next().value!)
      this.entries.set(text, { seenAt: now, name: undefined, lossy: false })
      return undefined
    }
    if (entry.name === undefined) {
      const name = (entry.name = this.prefix + this.prepared++)
      this.describing = entry
      this.protocol.parse({ name, text })
      this.protocol.describe({ type: "S", name })
      this.protocol.parsedStatements[name] = text
    }
    return entry.lossy ? undefined : entry.name
  }

  forget(text: string): void {
    const name = this.entries.get(text)?.name
    this.entries.delete(text)
    if (name === undefined) return
    this.protocol.close({ type: "S", name })
    delete this.protocol.parsedStatements[name]
  }

  /** The server has dropped every prepared statement, the borrowers' named ones too. */
  discarded(): void {
    this.entries.clear()
    this.protocol.parsedStatements = {}
  }
}
