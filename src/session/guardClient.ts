import { EventEmitter } from "node:events"
import { setImmediate } from "node:timers"
import { types } from "node:util"
import { property } from "../diagnostics/words.js"
import { abortableCall } from "./cancel/abortableCall.js"
import { abortErrorOf, reasonIn, type Signals, withSignalOf } from "./cancel/signals.js"
import { released } from "./QueryError.js"
import type { Session, Shape } from "./Session.js"
import { isCheckedCommit, settlingCommit } from "./transactions/lostCommit.js"
import type { Wire } from "./Wire.js"

type Fields = Record<string | symbol, unknown>

/** What all the stand-ins of one session have in common. */
interface Common {
  /** For each event of the real client, the stand-ins that listen to it. */
  audiences?: Map<string | symbol, Set<EventEmitter>>
  /** The methods that a set-up has added or replaced. */
  methods?: Fields
  latest?: Guard
}

const commons = new WeakMap<Session, Common>()
const GUARD = Symbol("guard")
/** `once` calls one of these. */
const addsListener = new Set<string | symbol>(["on", "addListener", "prependListener"])
const runsStatement = new Set(["query", "execute", "beginTransaction", "commit"])

/** The text of a statement that is given as such, or in a config of pg's or mysql2's. */
export const textIn = (query: unknown): string | undefined => {
  const text = typeof query === "string" ? query : (property(query, "text") ?? property(query, "sql"))
  return typeof text === "string" ? text : undefined
}

/** It uses the guard of its `this` if there is one, so that a wrapper which has kept the method works in later loans too. */
const guardedMethod = (guard: Guard, name: string): unknown =>
  function (this: { [GUARD]?: Guard } | undefined, ...args: Array<unknown>) {
    const own = this?.[GUARD] ?? guard
    const { activity } = own
    // Here, so that the next frame is the borrower's.
    if (activity?.captureSite) {
      const text = textIn(args[0])
      activity.noteCall(text, activity.captureSite(text))
    }
    return own.invoke(name, args)
  }

/** Whether a set-up has replaced the client's `query`, and so expects to see every statement. */
export const setUpReplacedQuery = (session: Session): boolean => commons.get(session)?.methods?.query !== undefined

/**
 * Makes a stand-in for the driver's client that works for one loan. Properties and listeners that a borrower adds go
 * with the loan; those added during set-up stay with the connection.
 */
export class Guard<W extends Wire = Wire> implements ProxyHandler<Fields> {
  readonly client: W["client"]
  private readonly real: Fields
  private readonly common: Common
  private readonly isSetUp: boolean
  private methods: Fields | undefined = undefined
  private revoked = false
  private savedSettings: Fields | undefined = undefined

  constructor(
    private readonly session: Session<W>,
    private readonly shape: Shape,
    /** Those that end the loan. */
    private readonly signals?: Signals | undefined
  ) {
    const owner = session.sandbox?.parent ?? session
    this.common = commons.get(owner) ?? commons.set(owner, {}).get(owner)!
    this.common.latest = this
    this.isSetUp = session.settingUp
    this.real = session.wire.client as unknown as Fields
    // The target has none of the client's fields, so that logging the stand-in shows no password.
    const own = Object.create(Object.getPrototypeOf(this.real) as object) as Fields
    this.client = new Proxy(Object.assign(own, this.common.methods), this) as unknown as W["client"]
    if (session.sandbox) session.whenDead(() => setImmediate(() => this.reportFault()))
  }

  /** A fault in a sandbox leaves the real client alive, so that emits nothing. */
  private reportFault(): void {
    const { client, revoked, session } = this
    if (revoked || session.failure!.retired) return
    if (client.listenerCount("error") > 0) client.emit("error", session.failure!.cause)
    client.emit("end")
  }

  get(own: Fields, key: string | symbol): unknown {
    if (key === GUARD) return this
    if (addsListener.has(key) && !Object.hasOwn(own, key)) return this.listening(own, key as string)
    // The stand-in is an emitter of its own, so its listeners get it as `this`, and end with the loan.
    if (Object.hasOwn(own, key) || key in EventEmitter.prototype) return own[key]
    const value = this.real[key]
    if (key === this.session.context.dialect.settingsField) return this.lendSettings(value as Fields)
    // pg keeps the Promise class in a field.
    if (typeof value === "function" && value !== Promise)
      return ((this.methods ??= {})[key] ??= guardedMethod(this, key as string))
    // A copy, or the driver's own methods could put a query into its queue, past the session's.
    if (Array.isArray(value)) return [...value]
    if (!this.revoked) this.session.wire.onRead?.(key)
    return value
  }

  /** Of its loan, until that ends. */
  get activity(): Session["activity"] | undefined {
    return this.revoked ? undefined : this.session.activity
  }

  has(own: Fields, key: string | symbol): boolean {
    return key in own || key in this.real
  }

  set(own: Fields, key: string | symbol, value: unknown): boolean {
    if (!this.isSetUp || key in EventEmitter.prototype) return Reflect.set(own, key, value)
    if (typeof value !== "function") return Reflect.set(this.real, key, value)
    this.common.methods = { ...this.common.methods, [key]: value }
    return Reflect.set(own, key, value)
  }

  invoke(method: string, args: Array<unknown>): unknown {
    const { session, common, client } = this
    // A method that the set-up has added keeps calling the set-up's client. Such a call belongs to the present loan.
    if (this.isSetUp && common.methods && common.latest !== this) return common.latest!.invoke(method, args)
    if (this.revoked && !session.context.dialect.helpers.includes(method)) return this.refuse(method, args)
    const signals = runsStatement.has(method) && withSignalOf(args[0], this.signals)
    const result = signals
      ? abortableCall(session, signals, args, this.shape, (shape) => this.call(method, args, shape))
      : this.call(method, args, this.shape)
    return result === this.real ? client : result
  }

  private call(method: string, args: Array<unknown>, shape: Shape): unknown {
    const { session, client } = this
    return method === "query" && isCheckedCommit(session, textIn(args[0]))
      ? settlingCommit(session, args, () => session.call(method, args, client, shape))
      : session.call(method, args, client, shape)
  }

  revoke(): void {
    const { savedSettings } = this
    this.revoked = true
    this.savedSettings = undefined
    if (this.isSetUp) return
    for (const audience of this.common.audiences?.values() ?? []) audience.delete(this.client)
    if (!savedSettings) return
    const settings = this.real[this.session.context.dialect.settingsField!] as Fields
    for (const name in settings) if (!Object.hasOwn(savedSettings, name)) delete settings[name]
    Object.assign(settings, savedSettings)
  }

  private lendSettings(settings: Fields): Fields {
    if (this.revoked) return { ...settings }
    this.savedSettings ??= { ...settings }
    return settings
  }

  /** Adds the listener to the stand-in, which from then on hears this event of the real client until its loan ends. */
  private listening(own: Fields, method: string): unknown {
    return (event: string | symbol, listener: () => void): unknown => {
      const { common, client, session } = this
      const audiences = (common.audiences ??= new Map<string | symbol, Set<EventEmitter>>())
      if (!audiences.has(event)) {
        const audience = new Set<EventEmitter>()
        audiences.set(event, audience)
        session.wire.client.on(event, (...args: Array<unknown>) => {
          for (const each of audience) if (each.listenerCount(event) > 0) each.emit(event, ...args)
        })
      }
      if (!this.revoked) audiences.get(event)!.add(client)
      EventEmitter.prototype[method as "on"].call(own, event, listener)
      return client
    }
  }

  /** Reports the refusal in the way that the caller expects to hear of errors, on a later turn in case it retries. */
  private refuse(method: string, args: Array<unknown>): unknown {
    const { dialect, classify } = this.session.context
    const text = method === "rollback" ? method : textIn(args[0])
    const aborted = abortErrorOf(this.signals)
    // The abort has rolled the transaction back, which the borrower's error handling is about to ask for.
    const isDone = aborted && typeof text === "string" && classify(text).rollsBack
    const error = aborted ?? released()
    const callback = args.findLast((arg) => typeof arg === "function") as
      ((...args: Array<unknown>) => void) | undefined
    if (callback) return void setImmediate(callback, ...(isDone ? [null, dialect.rolledBack()] : [error]))
    const promised = dialect.promiseMethods.includes(method) && !property(args[0], "submit")
    if (promised || types.isAsyncFunction(this.real[method]))
      return new Promise((resolve, reject) =>
        isDone ? resolve(dialect.rolledBack()) : setImmediate(reject, reasonIn(error))
      )
    if (isDone) return undefined
    // A stream hears of the abort as of any error. Knex would miss one that is thrown, and wait for ever.
    if (aborted && method === "query") return this.session.call(method, args, this.client, () => aborted)
    throw error
  }
}
