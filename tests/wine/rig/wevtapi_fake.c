/* A fake of Windows' event log. RIG_EVENTS names a folder with a UTF-8 file for each log, such as System.xml, which has
 * one entry to a line. Without it, the logs are empty. The query itself is not evaluated. */
#include "fakes.h"

struct handle { FILE *file; WCHAR text[8192]; };

__declspec(dllexport) void *WINAPI EvtQuery(void *session, const WCHAR *channel, const WCHAR *query, DWORD flags)
{
    char folder[MAX_PATH], path[2 * MAX_PATH];
    struct handle *results = calloc(1, sizeof(*results));

    snprintf(path, sizeof(path), "%s\\%ls.xml", setting("RIG_EVENTS", folder) ? folder : "", channel);
    if (flags & 1 && (results->file = fopen(setting("RIG_EVENTS", folder) ? path : "NUL", "r")))
        return results;
    SetLastError(ERROR_ACCESS_DENIED);
    return NULL;
}

__declspec(dllexport) BOOL WINAPI EvtNext(struct handle *results, DWORD size, struct handle **entries, DWORD timeout,
        DWORD flags, DWORD *returned)
{
    char line[8192];

    if (!(*returned = fgets(line, sizeof(line), results->file) != NULL))
        return SetLastError(ERROR_NO_MORE_ITEMS), FALSE;
    *entries = calloc(1, sizeof(**entries));
    return MultiByteToWideChar(CP_UTF8, 0, line, -1, (*entries)->text, ARRAYSIZE((*entries)->text)) != 0;
}

__declspec(dllexport) BOOL WINAPI EvtRender(void *context, struct handle *entry, DWORD flags, DWORD size, void *buffer,
        DWORD *used, DWORD *properties)
{
    *used = (wcslen(entry->text) + 1) * sizeof(WCHAR);
    if (flags != 1 || size < *used)
        return SetLastError(ERROR_INSUFFICIENT_BUFFER), FALSE;
    memcpy(buffer, entry->text, *used);
    return TRUE;
}

__declspec(dllexport) BOOL WINAPI EvtClose(struct handle *handle)
{
    if (handle->file)
        fclose(handle->file);
    free(handle);
    return TRUE;
}
