export const UNBOUND = "channel_binding is require, but the server did not offer SCRAM with channel binding over TLS"

/**
 * pg uses channel binding where it is offered, and goes without where it is not. This watches a login, and returns
 * true for the first message that shows it going without: before any password is sent.
 */
export const watchChannelBinding = (isEncrypted: () => boolean): ((event: string, message: any) => boolean) => {
  let proved = false
  return (event, message) => {
    switch (event) {
      case "authenticationSASL":
        return !isEncrypted() || !(message.mechanisms as Array<string>).includes("SCRAM-SHA-256-PLUS")
      case "authenticationSASLFinal":
        proved = true
        return false
      case "authenticationCleartextPassword":
      case "authenticationMD5Password":
        return true
      case "authenticationOk":
      case "readyForQuery":
        return !proved
      default:
        return false
    }
  }
}
