/* A program that knows nothing of DML Chat: it runs a model on DirectML through the onnxruntime.dll that Windows finds.
 *
 *     ort_app MODEL.onnx          load the model
 *     ort_app MODEL.onnx crash    give the runtime a null pointer
 *     ort_app MODEL.onnx survive  the same, but handle the access violation and go on
 *     ort_app MODEL.onnx dotnet   the same, but handle it as .NET does, by ending the process with its code
 *     ort_app MODEL.onnx throw    survive, and then die as .NET does of an exception that only its filter prints
 *
 * The numbers are the places of functions in the table OrtApi, which never change. */
#include <stdio.h>
#include <windows.h>

enum { GET_MESSAGE = 2, CREATE_ENV = 3, CREATE_SESSION = 7, CREATE_OPTIONS = 10, NO_MEM_PATTERN = 17, INPUT_COUNT = 30 };
typedef void *(*Call)();
static const WCHAR *mode = L"";

static LONG WINAPI on_exception(EXCEPTION_POINTERS *exception)
{
    if (exception->ExceptionRecord->ExceptionCode != EXCEPTION_ACCESS_VIOLATION)
        return EXCEPTION_CONTINUE_SEARCH;
    if (wcscmp(mode, L"dotnet"))
        ExitThread(0);
    fputs("Fatal error. System.AccessViolationException: Attempted to read or write protected memory.\n", stderr);
    fflush(stderr);
    return TerminateProcess(GetCurrentProcess(), EXCEPTION_ACCESS_VIOLATION);
}

static LONG WINAPI on_unhandled(EXCEPTION_POINTERS *exception)
{
    fputs("Unhandled exception. OnnxRuntimeException: 887A0005\n", stderr);
    fflush(stderr);
    return EXCEPTION_EXECUTE_HANDLER;
}

static DWORD WINAPI count_inputs(void *api)
{
    size_t count;
    return ((Call *)api)[INPUT_COUNT](NULL, &count) != NULL;
}

int wmain(int count, WCHAR **arguments)
{
    HMODULE runtime = LoadLibraryA("onnxruntime.dll");
    Call *base = ((Call)(void *)GetProcAddress(runtime, "OrtGetApiBase"))(), *api = base[0](17);
    Call append = (Call)(void *)GetProcAddress(runtime, "OrtSessionOptionsAppendExecutionProvider_DML");
    void *environment, *options, *session, *status;

    if (count > 2)
    {
        if (wcscmp(mode = arguments[2], L"crash"))
            AddVectoredExceptionHandler(0, on_exception);
        LoadLibraryA("coreclr.dll");
        WaitForSingleObject(CreateThread(NULL, 0, count_inputs, api, 0, NULL), INFINITE);
        SetUnhandledExceptionFilter(on_unhandled);
        if (!wcscmp(mode, L"throw"))
            RaiseException(0xE0434352, EXCEPTION_NONCONTINUABLE, 0, NULL);
        return 0;
    }
    api[CREATE_ENV](3, "app", &environment);
    api[CREATE_OPTIONS](&options);
    api[NO_MEM_PATTERN](options);
    if ((status = append(options, 0)) || (status = api[CREATE_SESSION](environment, arguments[1], options, &session)))
        return fprintf(stderr, "Error: %s\n", (char *)api[GET_MESSAGE](status)), 2;
    puts("The model is loaded.");
    return 0;
}
