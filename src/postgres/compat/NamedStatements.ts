import { closeStatement, Sent, statementNameOf, textOf, withName } from "../protocol/messages.js"

/** The name of the statement that a request's first message parses or binds, or `""`. */
export const nameIn = ([first]: ReadonlyArray<Buffer>): string =>
  first![0] === Sent.parse || first![0] === Sent.bind ? statementNameOf(first!) : ""

/**
 * The statements that a client has named. pg parses each once and then only binds it, but a cleaning can drop it and a
 * migration can outdate it. So its Parse is kept, to be sent again where the server needs that.
 */
export class NamedStatements {
  private readonly parses = new Map<string, Buffer>()
  /** With each, the proof under which it was parsed, if any. */
  private readonly onServer = new Map<string, object | undefined>()

  /** Call it with the first message of each request that has a name. */
  note(name: string, first: Buffer): void {
    if (first[0] !== Sent.parse) return
    this.parses.set(name, first)
    this.onServer.delete(name)
  }

  parseOf(name: string): Buffer | undefined {
    return this.parses.get(name)
  }

  textOf(name: string): string | undefined {
    const parse = this.parses.get(name)
    return parse && textOf(parse)
  }

  /** One that was parsed before its `proof` may be bound to a table that the name no longer means. */
  isOnServer(name: string, proof: object | undefined): boolean {
    return this.onServer.has(name) && (!proof || this.onServer.get(name) === proof)
  }

  /** It is parsed again at its next use. */
  forget(name: string): void {
    this.onServer.delete(name)
  }

  forgetAll(): void {
    this.onServer.clear()
  }

  /** The same messages, after a new Parse. PgBouncer takes a name to be in use even if its Parse has failed, hence the Close. */
  parsingAgain(name: string, messages: ReadonlyArray<Buffer>, proof: object | undefined): ReadonlyArray<Buffer> {
    const parse = this.parses.get(name)
    if (!parse) return messages
    this.onServer.set(name, proof)
    return [closeStatement(name), parse, ...(messages[0] === parse ? messages.slice(1) : messages)]
  }

  /** The same messages, for the unnamed statement. */
  unnamed(name: string, messages: ReadonlyArray<Buffer>): ReadonlyArray<Buffer> {
    const parse = this.parses.get(name)
    const [bind, ...rest] = messages[0] === parse ? messages.slice(1) : messages
    return parse && bind?.[0] === Sent.bind ? [withName(parse, ""), withName(bind, ""), ...rest] : messages
  }
}
