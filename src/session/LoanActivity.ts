import { type Site, Unrecorded } from "../diagnostics/site.js"
import type { Activity } from "../pool/ConnectionKind.js"
import type { Classify, Traits } from "../sqltext/classify.js"
import { redact } from "../sqltext/redact.js"
import { nextSettingsUse, type SettingsUse } from "../sqltext/settingsUse.js"
import { LocksAndChannels } from "./statements/LocksAndChannels.js"
import type { StatementQueue } from "./statements/StatementQueue.js"
import type { Ask, Dialect, Statement, Wire } from "./Wire.js"

const KEPT_TEXTS = 16

interface Observed {
  readonly wire: Wire
  readonly ask: Ask
  inTransaction(): boolean
  whenDead(callback: () => void): () => void
}

/** What a session's present loan has been doing. Diagnoses, leak warnings and liveness checks read it. */
export class LoanActivity implements Activity {
  /** Set for a loan whose line was not recorded. It gives the line of a call on the client, if the statement is rare. */
  captureSite: ((text: unknown) => Site | undefined) | undefined = undefined
  #statementSite: Site | undefined = undefined
  #statements = 0
  #latestText: string | undefined = undefined
  /** The texts of its latest statements, once it has more than one. */
  #texts: Array<string> | undefined = undefined
  #settingsUse: SettingsUse = "none"
  private readonly locksAndChannels = new LocksAndChannels()
  /** How many callers wait on `connection.lost`. */
  private lossWatchers = 0
  /** How many Effect streams are open. A reader may still be working on the last rows, so the loan is not idle. */
  private openStreams = 0
  /** How far a paused cursor had come when it was last looked at, and since when. */
  private paused: { readonly progress: number; readonly since: number } | undefined = undefined

  constructor(
    private readonly session: Observed,
    private readonly queue: StatementQueue,
    private readonly dialect: Dialect,
    private readonly classify: Classify
  ) {}

  /** A loan begins or ends. */
  clear(): void {
    this.captureSite = this.#statementSite = undefined
    this.#statements = 0
    this.#settingsUse = "none"
    this.#latestText = this.#texts = undefined
    this.locksAndChannels.clear()
  }

  /** A borrower's statement begins. */
  note(statement: Statement, traits: Traits): void {
    if (this.#latestText !== undefined) (this.#texts ??= [])[(this.#statements - 1) % KEPT_TEXTS] = this.#latestText
    this.#statements++
    this.#latestText = (statement.serves ?? statement).text
    this.#settingsUse = nextSettingsUse(this.#settingsUse, traits)
    if (!statement.last) this.locksAndChannels.note(traits)
  }

  /** A recorded line is kept in preference to one that was skipped. */
  noteSite(site: Site | undefined): void {
    if (site && !(site instanceof Unrecorded && this.#statementSite instanceof Error)) this.#statementSite = site
  }

  /** Every transaction has the same BEGIN, so another call with that says nothing about this loan. */
  noteCall(text: unknown, site: Site | undefined): void {
    const isTelling = site instanceof Error || (typeof text === "string" && !this.classify(text).controlsTransaction)
    if (isTelling) this.noteSite(site)
  }

  get statementSite(): Site | undefined {
    return this.#statementSite
  }

  /** Calls back when the session dies. A loan that waits for this is not a leak. Call the result exactly once. */
  watchLoss(callback: () => void): () => void {
    this.lossWatchers++
    const stopListening = this.session.whenDead(callback)
    return () => {
      this.lossWatchers--
      stopListening()
    }
  }

  /** The loan counts as active until the result is called. */
  openStream(): () => void {
    this.openStreams++
    return () => this.openStreams--
  }

  /** How many statements the loan has begun. */
  get statements(): number {
    return this.#statements
  }

  get latestText(): string | undefined {
    return this.#latestText
  }

  /** Whether a statement of this loan has run under what the loan has set. */
  get settingsUse(): SettingsUse {
    return this.#settingsUse
  }

  queryMillis(now: number): number {
    return this.queue.queryMillis(now)
  }

  inTransaction(): boolean {
    return this.session.inTransaction()
  }

  runningStatement(): string | undefined {
    const running = this.queue.current?.statement
    return running && (redact((running.serves ?? running).text, this.dialect.syntax) || "(unknown)")
  }

  latestStatement(): string | undefined {
    return this.#latestText && redact(this.#latestText, this.dialect.syntax)
  }

  repeatedStatement(): string | undefined {
    const texts = [...(this.#texts ?? []), ...(this.#latestText === undefined ? [] : [this.#latestText])]
    const shown = texts
      .filter((text) => !this.classify(text).controlsTransaction)
      .map((text) => redact(text, this.dialect.syntax))
    const count = (text: string): number => shown.filter((other) => other === text).length
    return shown.toSorted((a, b) => count(b) - count(a))[0]
  }

  get runningSince(): number | undefined {
    return this.queue.runningSince
  }

  /** A plain INSERT by itself seldom waits, and a busy pool of those is not worth a question. */
  get mayWaitForLock(): boolean {
    const running = this.queue.current?.statement
    if (!running || running.internal || running.batchedReads) return false
    const { mayWrite, verb } = this.classify(running.text)
    if (verb === "insert" && !this.session.inTransaction()) return /\bon\s+(conflict|duplicate)\b/i.test(running.text)
    return mayWrite || /advisory|get_lock/i.test(running.text)
  }

  activeAt(now: number): number {
    const { wire } = this.session
    if (this.openStreams > 0) return now
    if (!this.queue.current) return this.queue.lastEndedAt
    if (!wire.paused) return now
    if (wire.progress !== this.paused?.progress) this.paused = { progress: wire.progress, since: now }
    return this.paused.since
  }

  get isKept(): boolean {
    return this.locksAndChannels.any || this.lossWatchers > 0
  }

  /** The borrower waits on a channel or under a lock, and may be pinged. On MySQL a ping would change `ROW_COUNT()`. */
  get isListening(): boolean {
    return this.locksAndChannels.any && this.mayAsk
  }

  confirmKept(): void {
    if (this.mayAsk && !this.queue.busy)
      this.locksAndChannels.confirm(() => this.session.ask(this.dialect.holdingsSql!))
  }

  /** A question of the pool's would not disturb the borrower. */
  private get mayAsk(): boolean {
    return this.dialect.holdingsSql !== undefined && this.session.wire.transaction === "none"
  }
}
