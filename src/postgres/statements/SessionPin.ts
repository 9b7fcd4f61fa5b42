// A transaction pooler gives the server's session to another client whenever no transaction is open. A loan that has
// changed its session keeps it by holding an empty transaction open between its own: the pin.
import { clearInterval, setInterval } from "node:timers"
import { type Step, step } from "../protocol/Request.js"
import { BEGIN } from "./frame.js"

export const PIN: ReadonlyArray<Step> = [
  BEGIN,
  step(`SELECT pg_catalog.set_config(name, '0', true)
    FROM (VALUES ('idle_in_transaction_session_timeout'), ('transaction_timeout')) timeouts (name)
    WHERE pg_catalog.current_setting(name, true) IS NOT NULL`)
].map((step) => ({ ...step, cleans: true }))

/** A pooler may close a connection whose transaction is idle, so the pin is replaced this often, in real time. */
const RENEWAL_MILLIS = 400

/**
 * - `wanted`: the session will be pinned when the present transaction ends.
 * - `held`: it has been, so the borrower may rely on what is in it.
 * - `ending`: the same, but the loan's last statement has been sent.
 * - `lost`: the pooler has taken back a session that was held.
 */
export type PinState = "none" | "wanted" | "held" | "ending" | "lost"

export const isHeld = (state: PinState): boolean => state === "held" || state === "ending"

export class SessionPin {
  #state: PinState = "none"
  private timer: NodeJS.Timeout | undefined = undefined

  constructor(private readonly renew: () => void) {}

  get state(): PinState {
    return this.#state
  }

  get isWanted(): boolean {
    return this.#state === "wanted" || this.#state === "held"
  }

  want(): void {
    this.#state = isHeld(this.#state) ? "held" : "wanted"
  }

  noteLastStatement(): void {
    this.#state = isHeld(this.#state) ? "ending" : "none"
  }

  /** A transaction is about to end. True if `PIN` is to follow it. */
  takeIfWanted(): boolean {
    if (this.#state === "lost") return false
    this.#state = this.isWanted ? "held" : "none"
    if (this.#state === "held") this.timer ??= setInterval(this.renew, RENEWAL_MILLIS).unref()
    return this.#state === "held"
  }

  /** The server skipped a request, which was sent in this state. */
  revertTo(state: PinState): void {
    this.#state = state
  }

  /** A request that was sent in this state has ended with no transaction open. */
  lostPoolerSession(state: PinState): void {
    this.#state = isHeld(state) ? "lost" : "none"
  }

  clear(): void {
    this.#state = "none"
    clearInterval(this.timer)
    this.timer = undefined
  }
}
